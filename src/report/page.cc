#include "report/page.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "report/chart.h"

namespace onnxfit {
namespace {

constexpr std::string_view kHistoryStart = R"(<script type="application/json" id="history">)";
constexpr std::string_view kHistoryEnd = "</script>";

constexpr std::string_view kHead = R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --ink: #1b2230; --soft: #626c7d; --rule: #e3e6ec;
  --training: #2563eb; --held-out: #dd5a0b }
@media (prefers-color-scheme: dark) { :root { --page: #11141a; --card: #1a1f28; --ink: #e7eaf0; --soft: #98a2b3;
  --rule: #2b323f; --training: #6ea3ff; --held-out: #fb9a4b } }
body { max-width: 1060px; margin: 0 auto; padding: 32px 20px; background: var(--page); color: var(--ink);
  font: 15px/1.45 Inter, system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 26px; letter-spacing: -.02em }
h2 { margin: 0 0 8px; font-size: 15px }
header p, footer, small, th, summary { color: var(--soft); font-weight: 400 }
header p { margin: 4px 0 20px }
small, footer { font-size: 13px }
h2 small { margin-left: 10px }
.figures, .cards { display: grid; gap: 14px; margin-bottom: 14px }
.figures { grid-template-columns: repeat(auto-fit, minmax(150px, 1fr)) }
.cards { grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)) }
section { padding: 14px 16px; border: 1px solid var(--rule); border-radius: 10px; background: var(--card) }
.figures b { display: block; font-size: 24px; font-weight: 600; letter-spacing: -.02em }
.training { --line: var(--training) }
.held-out { --line: var(--held-out) }
small[class]::before { content: ""; display: inline-block; width: 14px; height: 3px; margin: 0 6px 3px 0;
  background: var(--line) }
svg { display: block; width: 100%; overflow: visible }
svg text { fill: var(--soft); font-size: 11.5px }
svg path { stroke: var(--rule) }
polyline { fill: none; stroke: var(--line); stroke-width: 1.8; stroke-linejoin: round }
polygon { fill: var(--line); opacity: .15 }
circle { fill: var(--line); stroke: var(--card) }
table { width: 100%; border-collapse: collapse; font-size: 14px }
th, td { padding: 5px 0; border-top: 1px solid var(--rule); text-align: left; vertical-align: top }
th { width: 38%; padding-right: 12px }
.findings th { width: auto }
.findings td { padding-right: 12px; overflow-wrap: break-word; white-space: pre-wrap }
summary { padding: 8px 0; font-size: 14px; cursor: pointer }
</style>
)";

std::string escaped(std::string_view text) {
  std::string html;
  for (const char c : text) {
    const bool isMarkup = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    html += isMarkup ? fmt::format("&#{};", static_cast<int>(c)) : std::string(1, c);
  }
  return html;
}

std::string duration(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 60) return fmt::format("{:.3g} s", seconds);
  if (whole < 3600) return fmt::format("{} min {} s", whole / 60, whole % 60);
  return fmt::format("{} h {} min", whole / 3600, whole / 60 % 60);
}

std::string headlineFigures(const History& history) {
  std::string html;
  const auto add = [&](const char* curve, std::string_view name, const auto& describe) {
    if (!history.contains(curve)) return;
    const auto [value, remark] = describe(history.at(curve).whole());
    html += fmt::format("<section><small>{}</small><b>{}</b><small>{}</small></section>\n", name, value, remark);
  };
  const auto percent = [](double share) { return fmt::format("{:.2f}%", 100 * share); };
  add(kLossCurve, "Training loss",
      [](const CurvePoint& all) { return std::pair(shortNumber(all.last), "at the last step"); });
  add(kHeldOutLossCurve, "Held-out loss",
      [](const CurvePoint& all) { return std::pair(shortNumber(all.last), "best " + shortNumber(all.lowest)); });
  add(kAccuracyCurve, "Held-out accuracy",
      [&](const CurvePoint& all) { return std::pair(percent(all.last), "best " + percent(all.highest)); });
  add(kSecondsCurve, "Time in steps", [](const CurvePoint& all) {
    return std::pair(duration(all.mean * static_cast<double>(all.count)),
                     fmt::format("{} ms each", shortNumber(1000 * all.mean)));
  });
  add(kMemoryCurve, "Memory", [](const CurvePoint& all) {
    return std::pair(shortNumber(std::round(all.highest)) + " MB", "most after any step");
  });
  return html;
}

/// Nothing if the run has none of these curves.
std::string chartCard(const ReportPage& page, std::string_view title, std::string_view unit,
                      std::initializer_list<std::string> curves, Chart chart = {}) {
  std::string notes = unit.empty() ? "" : fmt::format("<small>{}</small>", unit);
  for (const std::string& name : curves) {
    if (!page.history.contains(name)) continue;
    const bool isHeldOut = name == kHeldOutLossCurve || name == kAccuracyCurve;
    chart.lines.push_back({&page.history.at(name), isHeldOut});
    if (unit.empty() && (isHeldOut || curves.size() > 1)) {
      notes += fmt::format(R"(<small class="{0}">{0}</small>)", isHeldOut ? "held-out" : "training");
    }
  }
  if (chart.lines.empty()) return "";
  chart.lastStep = page.step;
  return fmt::format("<section><h2>{}{}</h2>{}</section>\n", title, notes, chart.draw());
}

/// Replaces each mean of rates, which would hide the slow steps, with the examples over the seconds.
void correctThroughput(History& history) {
  if (!history.contains(kThroughputCurve) || !history.contains(kExamplesCurve) || !history.contains(kSecondsCurve))
    return;
  std::vector<CurvePoint>& rates = history.at(kThroughputCurve).points;
  const std::vector<CurvePoint>& examples = history.at(kExamplesCurve).points;
  const std::vector<CurvePoint>& seconds = history.at(kSecondsCurve).points;
  for (size_t i = 0; i < std::min({rates.size(), examples.size(), seconds.size()}); ++i) {
    rates[i].mean = examples[i].mean / seconds[i].mean;
  }
}

std::string charts(ReportPage page) {
  correctThroughput(page.history);
  const Chart wide{.startsAtZero = false, .width = 1026, .height = 300};
  return fmt::format("<div class=\"cards\">{}</div>\n<div class=\"cards\">{}{}{}{}{}</div>\n",
                     chartCard(page, "Loss", "", {kLossCurve, kHeldOutLossCurve}, wide),
                     chartCard(page, "Accuracy", "", {kAccuracyCurve}, {.startsAtZero = false, .isShare = true}),
                     chartCard(page, "Learning rate", "", {kRateCurve}),
                     chartCard(page, "Throughput", "examples a second", {kThroughputCurve}),
                     chartCard(page, "Memory", "MB resident in the first process", {kMemoryCurve}),
                     chartCard(page, "Gradient norm", "before clipping", {kGradientNormCurve}));
}

std::string table(const ReportPage::Rows& rows) {
  std::string html = "<table>\n";
  for (const auto& [name, value] : rows)
    html += fmt::format("<tr><th>{}</th><td>{}</td></tr>\n", escaped(name), escaped(value));
  return html + "</table>";
}

}  // namespace

std::string ReportPage::html() const {
  const int64_t merged = history.contains(kLossCurve) ? history.at(kLossCurve).points[0].count : 1;
  const std::string footer =
      merged > 1 ? fmt::format("A training curve is the mean of every {} steps, and its band is their range.", merged)
                 : "";
  return fmt::format(
      R"({head}<title>{title}: training report</title>
<header><h1>{title}</h1><p>{state} at step {step}{total}</p></header>
<div class="figures">{figures}</div>
{charts}<!-- findings -->
<div class="cards"><section><h2>Run</h2>{facts}</section>
<section><h2>Options</h2>{chosen}<details><summary>Left at their defaults</summary>{defaults}</details></section></div>
<footer>{footer}</footer>
{start}{history}{end}
</html>
)",
      fmt::arg("head", kHead), fmt::arg("title", escaped(title)), fmt::arg("state", escaped(state)),
      fmt::arg("step", shortNumber(static_cast<double>(step))),
      fmt::arg("total", totalSteps >= step ? " of " + shortNumber(static_cast<double>(totalSteps)) : ""),
      fmt::arg("figures", headlineFigures(history)), fmt::arg("charts", charts(*this)), fmt::arg("facts", table(facts)),
      fmt::arg("chosen", table(chosenOptions)), fmt::arg("defaults", table(defaultOptions)), fmt::arg("footer", footer),
      fmt::arg("start", kHistoryStart), fmt::arg("history", toJson(history)), fmt::arg("end", kHistoryEnd));
}

History ReportPage::historyIn(std::string_view html, int64_t lastStep) {
  const size_t start = html.find(kHistoryStart);
  if (start == std::string_view::npos) return {};
  html.remove_prefix(start + kHistoryStart.size());
  return historyUpTo(lastStep, html.substr(0, html.find(kHistoryEnd)));
}

}  // namespace onnxfit
