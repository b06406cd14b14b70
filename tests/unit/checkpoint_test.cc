#include "checkpoint/checkpoint.h"

#include <gmock/gmock.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <limits>
#include <numeric>

#include "base/checksum.h"
#include "base/error.h"
#include "base/file.h"
#include "data/arrays.h"
#include "replicas.h"
#include "support.h"

namespace onnxfit::test {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::UnorderedElementsAre;

Tensor counting(const TensorType& type, double from = 1) {
  std::vector<double> values(type.size());
  std::iota(values.begin(), values.end(), from);
  return Tensor::ofReals(type, values);
}

Tensor stretchOf(const Tensor& whole, Chunk chunk) { return whole.strided({chunk.count}, {1}, chunk.first); }

std::vector<std::string> namesIn(const fs::path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.push_back(entry.path().filename());
  return names;
}

std::string textOf(const fs::path& path) { return std::string(asText(MappedFile::open(path)->bytes())); }
void writeText(const fs::path& path, const std::string& text) { std::ofstream(path, std::ios::binary) << text; }

std::string edited(std::string text, const std::string& before, const std::string& after) {
  return text.replace(text.find(before), before.size(), after);
}

/// The manifest with its first line made anew, as docs/checkpoints.md tells an outside script to.
std::string resealed(const std::string& manifest) {
  const std::string rest = manifest.substr(manifest.find('\n') + 1);
  return fmt::format("{{\"checksum\": \"{:016x}\",\n{}", checksum(asBytes(rest)), rest);
}

class Checkpoints : public testing::Test {
 protected:
  void SetUp() override {
    std::string pattern = fs::temp_directory_path() / "onnxfit é-XXXXXX";
    ASSERT_NE(mkdtemp(pattern.data()), nullptr);
    root = pattern;
    folder = root / "runs" / "a";
    saved = folder / "step-00000007";
  }
  void TearDown() override { fs::remove_all(root); }

  CheckpointContents contentsAt(int64_t step) const {
    CheckpointContents contents{{step, 2, 96}, settings};
    for (const auto& [name, tensor] : tensors) contents.tensors[name] = tensor.type();
    return contents;
  }

  /// One replica's part of a save in which every tensor is split evenly.
  void saveAs(Communicator& communicator, const fs::path& to, int64_t step = 7) const {
    const auto ownChunk = [&](const std::string& name) {
      return chunkOf(tensors.at(name).size(), communicator.size(), communicator.rank());
    };
    saveCheckpoint(to, contentsAt(step), communicator, ownChunk, [&](const std::string& name) {
      beforeRead(communicator, name);
      return stretchOf(tensors.at(name), ownChunk(name));
    });
  }

  void save(int64_t replicas, int64_t step = 7) const {
    runReplicas(replicas, 0, [&](Communicator& communicator, int) { saveAs(communicator, folder, step); });
  }

  void expectNewestHoldsAll(int64_t step = 7) const {
    const Checkpoint checkpoint = Checkpoint::newestIn(folder).value();
    EXPECT_EQ(checkpoint.contents().position, contentsAt(step).position);
    EXPECT_EQ(checkpoint.contents().settings, settings);
    EXPECT_EQ(checkpoint.contents().tensors, contentsAt(step).tensors);
    for (const auto& [name, tensor] : tensors) {
      for (const int64_t readers : {1, 2, 3, 5}) {
        for (int64_t reader = 0; reader < readers; ++reader) {
          const Chunk chunk = chunkOf(tensor.size(), readers, reader);
          EXPECT_TRUE(checkpoint.read(name, chunk) == stretchOf(tensor, chunk)) << name;
        }
      }
    }
  }

  std::string rejectionOfReading() const {
    return rejectionOf([&] {
      const Checkpoint checkpoint = Checkpoint::newestIn(folder).value();
      for (const auto& [name, type] : checkpoint.contents().tensors) checkpoint.read(name, {0, type.size()});
    });
  }

  fs::path root;
  fs::path folder;
  fs::path saved;
  NamedTensors tensors = {{"w", counting({DType::F32, {2, 3}})}};
  std::map<std::string, Settings> settings = {{"optimizer", {{"name", "adamw"}}}};
  std::function<void(Communicator&, const std::string&)> beforeRead = [](Communicator&, const std::string&) {};
};

TEST_F(Checkpoints, AreReadInAnyOtherChunking) {
  tensors = {{"a half", counting({DType::F16, {3}})},     {"bool", counting({DType::Bool, {5}}, 0)},
             {"double", counting({DType::F64, {2}})},     {"empty", counting({DType::F32, {4, 0}})},
             {"matrix", counting({DType::F32, {7, 13}})}, {"scalar", counting({DType::I64, {}})}};
  for (const int64_t replicas : {1, 2, 3}) {
    save(replicas, replicas);
    expectNewestHoldsAll(replicas);
  }
}

TEST_F(Checkpoints, KeepAnyBytesInNamesAndSettings) {
  tensors.clear();
  for (const std::string& name : {""s, "__metadata__"s, "%5F_metadata__"s, "\xff"s, "\xfe"s, "%FF"s, "%"s, "é"s,
                                  "a\0b"s, "a"s, "\"\\\n"s, "../w"s, "onnxfit::m/w"s}) {
    tensors[name] = counting({DType::F32, {3}}, static_cast<double>(tensors.size()));
    settings[name][name] = name;
  }
  settings["nothing"] = {};
  save(2);
  expectNewestHoldsAll();
}

TEST_F(Checkpoints, MayHoldNoElements) {
  tensors = {{"empty", counting({DType::F32, {0}})}};
  save(2);
  EXPECT_THAT(namesIn(saved), ElementsAre("manifest.json"));
  expectNewestHoldsAll();
}

TEST_F(Checkpoints, AreAlignedSafetensorsInWhichWholeTensorsKeepTheirShape) {
  tensors["a"] = counting({DType::F16, {1, 1}});
  save(2);
  EXPECT_THAT(namesIn(saved),
              UnorderedElementsAre("manifest.json", "rank-00000.safetensors", "rank-00001.safetensors"));
  const NamedTensors arrays = ArrayFile::read(saved / "rank-00000.safetensors").arrays;
  EXPECT_TRUE(arrays.at("a") == tensors.at("a"));
  EXPECT_TRUE(arrays.at("w") == counting({DType::F32, {3}}));
  EXPECT_EQ(reinterpret_cast<uintptr_t>(arrays.at("w").data()) % sizeof(float), 0U);
}

TEST_F(Checkpoints, LetReadCommunicateAlsoOnReplicasThatWriteNothing) {
  runReplicas(3, 0, [&](Communicator& communicator, int) {
    const Tensor& whole = tensors.at("w");
    const Tensor own = stretchOf(whole, chunkOf(whole.size(), 3, communicator.rank()));
    const Chunk written{0, communicator.rank() == 1 ? whole.size() : 0};
    saveCheckpoint(
        folder, contentsAt(7), communicator, [&](const std::string&) { return written; },
        [&](const std::string&) {
          return stretchOf(communicator.gatherChunks(own, whole.type(), Grouping::all(3)), written);
        });
    EXPECT_TRUE(fs::exists(saved));
  });
  EXPECT_THAT(namesIn(saved), UnorderedElementsAre("manifest.json", "rank-00001.safetensors"));
  expectNewestHoldsAll();
}

// Checkpoints like this one are on users' disks, so it must never be changed to suit the reader.
TEST_F(Checkpoints, OfVersionOneStayReadable) {
  fs::create_directories(saved);
  writeText(saved / "manifest.json", R"({"checksum": "d409b1947d4f29f7",
  "format": "onnxfit-checkpoint",
  "version": 1,
  "position": {"step": 7, "epoch": 2, "example": 96},
  "settings": {"optimizer": {"name": "adamw"}},
  "tensors": {"w%FF": {"dtype": "F32", "shape": [1,2], "pieces": [
    {"file": "rank-00000.safetensors", "first": 0, "count": 2, "checksum": "4de8d78f7134f4b7"}]}}
}
)");
  writeText(saved / "rank-00000.safetensors", "\x3b\0\0\0\0\0\0\0"s +
                                                  R"({"w%FF":{"data_offsets":[0,8],"dtype":"F32","shape":[1,2]}})" +
                                                  "\0\0\x80\x3f\0\0\0\x40"s);
  tensors = {{"w\xff", counting({DType::F32, {1, 2}})}};
  expectNewestHoldsAll();
}

TEST_F(Checkpoints, TheNewestHasTheMostSteps) {
  EXPECT_FALSE(Checkpoint::newestIn(folder));
  prepareCheckpointFolder(folder);
  EXPECT_THAT(namesIn(folder), IsEmpty());
  EXPECT_FALSE(Checkpoint::newestIn(folder));
  for (const int64_t step : {99'999'999, 100'000'000, 0}) save(1, step);
  expectNewestHoldsAll(100'000'000);
  fs::rename(folder / "step-00000000", folder / "step-200000000");
  EXPECT_THAT(rejectionOfReading(), HasSubstr("this is the checkpoint of step 0"));
}

TEST_F(Checkpoints, NeedAFolder) {
  writeText(root / "file", "text");
  for (const fs::path& path : {root / "file", root / "file" / "inside", fs::path()}) {
    EXPECT_THAT(rejectionOf([&] { prepareCheckpointFolder(path); }), HasSubstr("cannot save checkpoints in"));
  }
  EXPECT_THAT(rejectionOf([&] { Checkpoint::newestIn(root / "file"); }), HasSubstr("cannot look for checkpoints"));
}

TEST_F(Checkpoints, ReplaceOneOfTheSameStep) {
  save(3);
  tensors["w"] = counting({DType::F32, {2, 3}}, 50);
  save(1);
  EXPECT_THAT(namesIn(folder), ElementsAre("step-00000007"));
  EXPECT_THAT(namesIn(saved), UnorderedElementsAre("manifest.json", "rank-00000.safetensors"));
  expectNewestHoldsAll();
}

TEST_F(Checkpoints, IgnoreAndThenClearWhatAKilledSaveLeft) {
  save(2);
  fs::copy(saved, folder / "step-00000009.0123456789abcdef.partial");
  fs::create_directory(folder / "step-00000007.replaced");
  for (const char* name : {"step-00000009.best", "step-9", "step-", "notes.partial"}) writeText(folder / name, "mine");
  expectNewestHoldsAll();
  save(2, 8);
  EXPECT_THAT(namesIn(folder), UnorderedElementsAre("step-00000007", "step-00000008", "step-00000009.best", "step-9",
                                                    "step-", "notes.partial"));
}

TEST_F(Checkpoints, TwoWritersOfOneFileEachLeaveItWhole) {
  fs::create_directories(folder);
  AtomicFile first(folder / "file");
  first.write(asBytes("first"));
  AtomicFile second(folder / "file");
  second.write(asBytes("sec"));
  first.commit();
  EXPECT_EQ(textOf(folder / "file"), "first");
  second.write(asBytes("ond"));
  second.commit();
  EXPECT_EQ(textOf(folder / "file"), "second");
  EXPECT_THAT(namesIn(folder), ElementsAre("file"));
}

TEST_F(Checkpoints, SurviveAKillBetweenTheRenamesOfAReplacement) {
  save(2);
  fs::rename(saved, folder / "step-00000007.replaced");
  expectNewestHoldsAll();
  save(1, 3);
  EXPECT_THAT(namesIn(folder), UnorderedElementsAre("step-00000003", "step-00000007"));
  expectNewestHoldsAll();
}

TEST_F(Checkpoints, AFailureOnOneReplicaStopsAllAndLeavesNothing) {
  tensors["x"] = tensors["y"] = counting({DType::F32, {9}});
  save(3);
  for (const bool communicates : {false, true}) {
    for (const int64_t failing : {0, 1, 2}) {
      beforeRead = [&](Communicator& communicator, const std::string& name) {
        if (name == "x" && communicator.rank() == failing) reject("no more");
        if (communicates) communicator.gatherText("");
      };
      EXPECT_THAT(rejectionOf([&] { save(3, 7 + failing); }), HasSubstr("no more"));
      EXPECT_THAT(namesIn(folder), ElementsAre("step-00000007"));
    }
  }
  expectNewestHoldsAll();
}

TEST_F(Checkpoints, RefuseValuesThatAreNotFinite) {
  for (const double value : {std::numeric_limits<double>::quiet_NaN(), -std::numeric_limits<double>::infinity()}) {
    tensors["w"].setReal(5, value);
    EXPECT_THAT(rejectionOf([&] { save(2); }), HasSubstr("\"w\" has values that are not finite"));
    EXPECT_THAT(namesIn(folder), IsEmpty());
  }
}

TEST_F(Checkpoints, RefuseChunksThatOverlap) {
  const auto saveWholeOnEach = [&](Communicator& communicator, int) {
    saveCheckpoint(
        folder, contentsAt(7), communicator,
        [](const std::string&) {
          return Chunk{0, 6};
        },
        [&](const std::string& name) { return tensors.at(name); });
  };
  EXPECT_THROW(runReplicas(2, 0, saveWholeOnEach), Error);
  EXPECT_THAT(namesIn(folder), IsEmpty());
}

TEST_F(Checkpoints, NeedAFolderThatAllReplicasShare) {
  const std::array<fs::path, 2> folders = {folder, root / "other machine"};
  for (const fs::path& own : folders) prepareCheckpointFolder(own);
  const auto rejectionOnTwo = [](const std::function<void(Communicator&)>& work) {
    return rejectionOf([&] { runReplicas(2, 0, [&](Communicator& communicator, int) { work(communicator); }); });
  };
  EXPECT_EQ(rejectionOnTwo([&](Communicator& own) { checkCheckpointFolderIsShared(folder, own); }), "");
  EXPECT_THAT(rejectionOnTwo([&](Communicator& own) { checkCheckpointFolderIsShared(folders[own.rank()], own); }),
              HasSubstr("must be shared between the machines"));
  EXPECT_THAT(rejectionOnTwo([&](Communicator& own) { saveAs(own, folders[own.rank()]); }),
              HasSubstr("must be shared between the machines"));
  for (const fs::path& own : folders) EXPECT_THAT(namesIn(own), IsEmpty());
}

TEST_F(Checkpoints, NoticeAnyChangedByteAndAnyCut) {
  save(2);
  for (const std::string name : {"manifest.json", "rank-00001.safetensors"}) {
    const std::string whole = textOf(saved / name);
    for (size_t i = 0; i < whole.size(); ++i) {
      std::string changed = whole;
      changed[i] ^= 1;
      for (const std::string& damaged : {changed, whole.substr(0, i)}) {
        fs::remove(saved / name);  // Some file systems would flush a file that is overwritten.
        writeText(saved / name, damaged);
        ASSERT_THAT(rejectionOfReading(), AllOf(HasSubstr(name + ": the checkpoint is damaged"), HasSubstr("Restore")))
            << "at byte " << i;
      }
    }
    writeText(saved / name, whole);
  }
}

TEST_F(Checkpoints, ReadOnlyTheFilesThatTheyNeed) {
  save(2);
  fs::remove(saved / "rank-00001.safetensors");
  EXPECT_TRUE(Checkpoint::newestIn(folder)->read("w", {1, 2}) == counting({DType::F32, {2}}, 2));
  EXPECT_THAT(rejectionOfReading(), AllOf(HasSubstr("rank-00001.safetensors"), HasSubstr("the file is missing")));
  fs::copy(saved / "rank-00000.safetensors", saved / "rank-00001.safetensors");
  EXPECT_THAT(rejectionOfReading(), HasSubstr("\"w\" does not match its checksum"));
}

TEST_F(Checkpoints, FollowNoLinks) {
  save(1);
  fs::rename(saved / "rank-00000.safetensors", root / "outside");
  fs::create_symlink(root / "outside", saved / "rank-00000.safetensors");
  EXPECT_THAT(rejectionOfReading(), HasSubstr("must not be links"));
}

TEST_F(Checkpoints, RefuseWhatTheyDoNotHold) {
  save(1);
  const Checkpoint checkpoint = Checkpoint::newestIn(folder).value();
  EXPECT_THAT(rejectionOf([&] { checkpoint.read("v", {0, 1}); }), HasSubstr("has no tensor \"v\""));
  EXPECT_THROW(checkpoint.read("w", {4, 3}), Error);
}

TEST_F(Checkpoints, DoNotTrustAManifestForItsChecksum) {
  save(2);
  const std::string manifest = textOf(saved / "manifest.json");
  const auto rejectionWith = [&](const std::string& text) {
    writeText(saved / "manifest.json", resealed(text));
    return rejectionOfReading();
  };
  const std::string nested = std::string(20'000, '[') + std::string(20'000, ']');
  const std::vector<std::array<std::string, 3>> cases = {
      {R"("version": 1)", R"("version": 2)", "Use a newer onnxfit"},
      {"onnxfit-checkpoint", "other", "its format is not"},
      {R"("step": 7)", R"("step": -7)", "a count is"},
      {R"("epoch": 2)", R"("epoch": 1e300)", "a count is"},
      {R"("example": 96)", R"("example": 18446744073709551615)", "a count is"},
      {R"("adamw")", nested, "of the wrong kind"},
      {R"("tensors")", R"("weights")", "a field is missing"},
      {R"("w")", R"("%77")", "wrongly escaped"},
      {R"("w")", R"("v")", "the file has no \"v\""},
      {"F32", "F8_E4M3", "dtype is unknown"},
      {"F32", "I32", "the file has no \"w\" of type i32[3]"},
      {"[2,3]", "[4294967296,4294967296]", "not a possible shape"},
      {"[2,3]", "[2,4]", "each of its 8 elements once"},
      {R"("first": 3)", R"("first": 2)", "each of its 6 elements once"},
      {R"("first": 3, "count": 3)", R"("first": 3, "count": 9223372036854775807)", "each of its 6 elements once"},
      {R"(3, "checksum": ")", R"(3, "checksum": "0)", "16 hexadecimal digits"},
      {"rank-00001", "../step-00000007/rank-00001", "in the same folder"},
      {"rank-00001", "/rank-00001", "in the same folder"},
      {"rank-00001", "..%00", "in the same folder"},
  };
  for (const auto& [before, after, problem] : cases) {
    EXPECT_THAT(rejectionWith(edited(manifest, before, after)), HasSubstr(problem)) << before;
  }
  const std::string vast = edited(manifest, R"("first": 3, "count": 3)", R"("first": 3, "count": 99999999999997)");
  EXPECT_THAT(rejectionWith(edited(vast, "[2,3]", "[100000000000000]")), HasSubstr("the file has no \"w\""));
  EXPECT_EQ(rejectionWith(edited(manifest, R"("version": 1)", R"("version": 1, "added later": [])")), "");
}

}  // namespace
}  // namespace onnxfit::test
