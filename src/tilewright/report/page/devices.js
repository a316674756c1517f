// The host program of a function that runs on several devices: the text report's figures.

function devicesCard({ devices }, selection) {
  if (!devices) return [];
  const title = `${showWhole(devices.count)} devices, as compiled`;
  if (devices.refused) {
    const reason = withCode(`It cannot be run on several devices: ${devices.refused}`);
    return [card(title, "", element("p.bad", reason))];
  }
  const columns = [
    ["collective", (each) => each.kind],
    PLACE_COLUMN,
    ["along", (each) => each.axes.join(" "), "extra"],
    ["group", (each) => showWhole(each.group), "right.extra"],
    ["over", (each) => each.over, "extra"],
    ["runs", (each) => showTrips(each.runs), "right.extra"],
    ["sent/gpu", (each) => showBytes(each.sent_bytes / devices.count), "right"],
    ["time", (each) => showTime(each.ns), "right"],
  ];
  const collectives = [...devices.collectives].sort((a, b) => b.ns - a.ns);
  const list = table(columns, collectives, (row, each) => selection.link(row, each));
  const note = [
    `${showTime(devices.predicted_ns)} with overlap`,
    `${showTime(devices.compute_ns)} of compute`,
    `a peak of ${showBytes(devices.peak_bytes)} per gpu`,
  ].join(", ");
  const parts = collectives.length
    ? [deviceLanes(devices, selection), list]
    : [element("p.muted", "No collectives.")];
  return [card(title, note, ...parts)];
}

/** A long loop has only its first trips here, so the lanes may have gaps. */
function deviceLanes({ timeline: spans }, selection) {
  const end = greatest(spans.map((span) => span.end_ns));
  const percent = (ns) => `${(100 * ns) / end}%`;
  const bar = (span) => {
    const style = { left: percent(span.start_ns), width: percent(duration(span)) };
    const node = element(`span.${span.lane}-bar`, { style }, span.name);
    const times = `${showTime(duration(span))}, from ${showTime(span.start_ns)}`;
    return selection.link(withTooltip(node, [`${span.name} · ${showPlace(span)}`, times]), span);
  };
  const lane = (name) => element("div", spans.filter((span) => span.lane === name).map(bar));
  return element(
    "div.lanes",
    ["compute", "link"].flatMap((name) => [element("span", name), lane(name)]),
    element("span"),
    element("p.status", element("span", "0"), element("span", showTime(end))),
  );
}

function communicationTotals({ devices }) {
  if (!devices?.communication_ns) return [];
  const whole = devices.communication_ns;
  const share = (ns) => `${showShare(ns, whole)} of ${showTime(whole)}`;
  return [
    totalCard("Exposed communication", showTime(devices.exposed_ns), share(devices.exposed_ns)),
    totalCard("Hidden communication", showTime(devices.hidden_ns), share(devices.hidden_ns)),
  ];
}
