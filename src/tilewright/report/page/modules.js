// The tree of modules and calls. A row opens to show those below it.

const FIRST_MODULE_ROWS = 16;

/** The costliest rows, while there is room for their children. */
function openedAtFirst(root) {
  const opened = new Set();
  let room = FIRST_MODULE_ROWS;
  for (const pending = [root]; pending.length; pending.sort((a, b) => timeOf(a) - timeOf(b))) {
    const node = pending.pop();
    if (!node.children || (node !== root && node.children.length > room)) continue;
    room -= node.children.length;
    opened.add(node);
    pending.push(...node.children);
  }
  return opened;
}

function modulesCard({ modules: root }) {
  if (!root.children) return [];
  const [opened, isMeasured, list] = [openedAtFirst(root), "measured_ns" in root, element("div")];
  const shown = (node, depth) => [
    { ...node, node, depth },
    ...(opened.has(node) ? node.children.flatMap((child) => shown(child, depth + 1)) : []),
  ];
  const overheads = Object.entries({
    [`of which ${showTrips(root.launches)} launches`]: root.launch_ns,
    "of which communication": root.communication_ns,
  })
    .filter(([, ns]) => ns && !isMeasured)
    .map(([name, ns]) => ({ name, predicted_ns: ns, depth: 0 }));
  const name = ({ name, count, node, depth }) =>
    element(
      "span.module",
      { style: { paddingLeft: `${14 * depth}px` } },
      element("span.muted.fold", node?.children && (opened.has(node) ? "▾" : "▸")),
      name,
      count > 1 && muted(` × ${showWhole(count)}`),
    );
  const columns = [
    ["module or call", name, "wraps"],
    ...timeColumns(timeOf, timeOf(root)),
    ["", (row) => meter(Math.min(timeOf(row), timeOf(root)), timeOf(root)), "share"],
    ...(isMeasured ? [PREDICTED_COLUMN] : []),
    ["FLOPs", (row) => row.node && showCount(row.flops), "right.extra"],
    ["gmem", (row) => row.node && showBytes(row.bytes), "right.extra"],
    ["launches", (row) => row.node && showTrips(row.launches), "right.extra"],
  ];
  const draw = (focused) => {
    const rows = [...shown(root, 0), ...overheads];
    const toggle = (node) => () => (opened.delete(node) || opened.add(node), draw(node));
    const finish = (row, { node }) => {
      if (!node?.children) return row;
      row.setAttribute("aria-expanded", opened.has(node));
      return clickable(row, toggle(node));
    };
    list.replaceChildren(table(columns, rows, finish));
    if (focused) list.querySelector("tbody").rows[rows.findIndex((x) => x.node === focused)].focus();
  };
  draw();
  return [card("Modules and calls", "a row includes those below it", list)];
}
