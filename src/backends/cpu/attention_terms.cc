#include "backends/cpu/attention_terms.h"

#include "backends/cpu/threads.h"
#include "ir/attention.h"
#include "ir/builder.h"
#include "ir/rewrite.h"

namespace onnxfit::cpu {

TileProgram TermProgram::translate(Value term, const KernelSpec& spec) {
  const auto body = std::make_shared<Graph>();
  GraphCopier copier(term.graph(), *body);
  Graph outer;
  Values operands;
  std::vector<Ints> stridesInRow;
  const auto addSource = [&](const Node& node, Source source) {
    const std::string name = std::to_string(sources_.size());
    copier.bind(node.result(), input(*body, name, node.types[0]));
    operands.push_back(input(outer, name, node.types[0]));
    stridesInRow.push_back({source.strides[3]});
    sources_.push_back(std::move(source));
  };
  const std::vector<bool> needed = findAncestors(term.graph(), {term});
  for (const Node* node : term.graph().nodes()) {
    if (!needed[node->id] || node->types[0].shape != term.shape()) continue;
    if (node->op == Op::Input) {
      addSource(*node, {static_cast<size_t>(node->id), spec.strides[node->id], std::nullopt, 0});
    } else if (node->op == Op::Random) {
      addSource(*node, {static_cast<size_t>(node->operands[0].node().id), rowMajorStrides(term.shape()),
                        node->attributes.integer("stream"), node->attributes.integer("per_example")});
    } else {
      copier.copy(*node);
    }
  }
  body->outputs.push_back({"0", cast(copier[term], DType::F32)});
  const Node& fused = outer.add(Op::Fused, operands, {{"body", std::shared_ptr<const Graph>(body)}});
  return TileProgram(KernelSpec{fused, stridesInRow, {std::vector<bool>(operands.size())}});
}

int64_t TermProgram::scratchBytes() const {
  const auto draws = std::ranges::count_if(sources_, [](const Source& source) { return source.stream.has_value(); });
  return program_.frameBytes() + draws * program_.tileSize() * int64_t{sizeof(float)};
}

bool TermProgram::variesAlong(size_t axis) const {
  return std::ranges::any_of(sources_, [&](const Source& source) { return source.strides[axis] != 0; });
}

void TermProgram::evaluate(float* out, const KernelArguments& arguments, Frame& frame, RowIndex row,
                           KeyRange keys) const {
  if (keys.size() == 0) return;
  // Tiles of equal length can reuse each other's broadcasts, so the last tile overlaps the one before it.
  const int64_t count = ceilDiv(keys.size(), ceilDiv(keys.size(), program_.tileSize()));
  for (int64_t next = keys.begin; next < keys.end; next += count) {
    const int64_t first = std::min(next, keys.end - count);
    float* draws = frame.draws;
    for (size_t i = 0; i < sources_.size(); ++i) {
      const auto& [slot, strides, stream, perExample] = sources_[i];
      const int64_t place = row[0] * strides[0] + row[1] * strides[1] + row[2] * strides[2] + first * strides[3];
      if (!stream) {
        frame.tiles.window(i) = {arguments.tensors[slot] + place * program_.elementBytes(i), 0, strides[3]};
        continue;
      }
      const int64_t* key = arguments.get<int64_t>(slot);
      rows_.fillUniform(draws, key[0], *stream, key[1] * perExample + place, count);
      frame.tiles.window(i) = {reinterpret_cast<std::byte*>(draws), 0, 1};
      draws += program_.tileSize();
    }
    frame.tiles.window(sources_.size()) = {reinterpret_cast<std::byte*>(out + first - keys.begin), 0, 1};
    frame.tiles.run(1, count);
  }
}

TermRows::TermRows(const KernelSpec& spec, int threads) : threads_(threads) {
  const Graph alone = isolate(spec.node);
  const Node& node = alone.outputs[0].value.node();
  const auto [bias, shown, kept] = AttentionTerms::of(node, node.operands);
  queries_ = bias.dim(2);
  keys_ = bias.dim(3);
  rowBytes_ = roundUp(keys_ * int64_t{sizeof(float)}, kAlignment);
  const Values terms = {bias, shown, kept};
  for (int64_t term = 0; term < kTerms; ++term) {
    if (!terms[term]) continue;
    termBytes_ = std::max(termBytes_, rowBytes_ + programs_[term].emplace(terms[term], spec).scratchBytes());
  }
  int64_t rows = 1;
  for (const int axis : {2, 1, 0}) {
    const bool varies = programs_[kBias]->variesAlong(axis) || (shown && programs_[kShown]->variesAlong(axis));
    surveyShape_[axis] = varies ? bias.dim(axis) : 1;
    surveyStrides_[axis] = varies ? rows : 0;
    rows *= surveyShape_[axis];
  }
  surveyBytes_ = roundUp(rows * int64_t{sizeof(VisibleKeys)}, kAlignment);
}

void TermRows::survey(const KernelArguments& arguments, const int64_t* places) const {
  const int64_t heads = surveyShape_[1];
  const int64_t queries = surveyShape_[2];
  const bool skips = places != nullptr && surveyStrides_[0] != 0 && surveyStrides_[2] != 0;
  const Partition partition(surveyShape_[0] * heads * queries, keys_, threads_);
  parallelTasks(partition.tasks(), [&](int64_t task, int thread) {
    Reader reader(*this, arguments, thread);
    for (int64_t item = partition.begin(task); item < partition.end(task); ++item) {
      const RowIndex row = {item / queries / heads, item / queries % heads, item % queries};
      if (skips && places[row[0] * queries + row[2]] < 0) continue;
      VisibleKeys& visible = surveyed(arguments, row);
      visible = rows_.visibleKeys(reader.bias(row, {0, keys_}), keys_);
      if (!visible.isPlain || !programs_[kShown]) continue;
      const KeyRange keys = {visible.begin, visible.end};
      const float* shown = reader.shown(row, keys);
      visible.isPlain = rows_.dot(shown, shown, keys.size()) == static_cast<float>(keys.size());
    }
  });
}

TermRows::Reader::Reader(const TermRows& terms, const KernelArguments& arguments, int thread)
    : terms_(terms),
      arguments_(arguments),
      scratch_(arguments.scratch + terms.surveyBytes_ + thread * kTerms * terms.termBytes_) {}

const float* TermRows::Reader::evaluate(Term term, RowIndex row, KeyRange keys) {
  const std::optional<TermProgram>& program = terms_.programs_[term];
  if (!program) return nullptr;
  std::byte* own = scratch_ + term * terms_.termBytes_;
  if (!frames_[term]) frames_[term].emplace(*program, own + terms_.rowBytes_);
  program->evaluate(reinterpret_cast<float*>(own), arguments_, *frames_[term], row, keys);
  return reinterpret_cast<float*>(own);
}

}  // namespace onnxfit::cpu
