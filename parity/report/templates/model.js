// One comparison's layers, unpacked from the rows that views/layers.py wrote.

const FILTERS = {
  all: (node) => node.status !== "container",
  culprits: (node) => node.status === "culprit",
  affected: (node) => node.status === "affected",
  unpaired: (node) => node.status === "unpaired",
};

function unpack({ number, rows, limits, texts, closeUps }) {
  const figures = (row) => {
    if (!row) return null;
    const [bound, error, isOver, maxAbs, ...moments] = row;
    const [limit, isAbsolute, reason] = limits[bound];
    return { limit, isAbsolute, reason, error, isOver, maxAbs, moments, isMeasured: row.length > 1 };
  };
  const nodes = [];
  for (const [above, name, kind, type, remark, fix, depth, call, reference, own, drift] of rows) {
    const parent = nodes[above];
    const isTheirs = texts[kind] === "reference";
    const node = {
      index: nodes.length,
      parent,
      children: [],
      level: parent ? parent.level + 1 : 0,
      name: name || "(top level)",
      path: isTheirs || !parent?.path ? name : `${parent.path}.${name}`,
      isTheirs,
      status: isTheirs ? "unpaired" : texts[kind],
      type: texts[type],
      remark: texts[remark],
      fix: texts[fix],
      depth,
      call,
      reference,
      own: figures(own),
      accumulated: figures(drift),
      closeUp: closeUps[nodes.length],
      inside: { culprit: 0, unpaired: 0 },
    };
    parent?.children.push(node);
    nodes.push(node);
    if (node.status in node.inside) for (const outer of ancestors(node)) outer.inside[node.status]++;
  }
  const byDepth = [];
  for (const node of nodes) if (node.own) byDepth[node.depth] = node;
  return { number, nodes, byDepth, closeUps: Object.keys(closeUps).length };
}

function ancestors(node) {
  const found = [];
  for (let outer = node.parent; outer; outer = outer.parent) found.push(outer);
  return found;
}

const titleOf = (node) => (node.path || "(top level)") + (node.call ? ` (call ${node.call + 1})` : "");

function depthChart({ byDepth }, onPick) {
  const series = (name, nodes, value, style) => ({
    name,
    x: nodes.map((node) => node.depth),
    y: nodes.map(value),
    isLimit: false,
    ...style,
  });
  const measured = (kind) => byDepth.filter((node) => node[kind].isMeasured);
  const errors = (kind, style) => series(`${kind} error`, measured(kind), (n) => n[kind].error, style);
  const limits = (kind, colour) =>
    series(`${kind} limit`, byDepth, (n) => n[kind].limit, { colour, isLimit: true, isStepped: true });
  const culprits = byDepth.filter(FILTERS.culprits);
  const blamed = { colour: "--wrong", isDotted: true, isSilent: true, size: 5 };
  return {
    title: "Error by depth",
    xLabel: "layer, in the order in which they finish",
    yLabel: "error (log scale)",
    hint: "Own error is what a layer adds to right inputs; accumulated error is what a free run has reached there.",
    logY: true,
    height: 230,
    series: [
      errors("own", { colour: "--s0", isDotted: true }),
      errors("accumulated", { colour: "--s4" }),
      culprits.length && series("culprit", culprits, (n) => n.own.error ?? NaN, blamed),
      limits("own", "--s0"),
      limits("accumulated", "--s4"),
    ].filter((each) => each),
    marks: culprits.length > 60 ? [] : culprits.map((node) => [node.depth, titleOf(node)]),
    describe: (depth) => titleOf(byDepth[depth]),
    onPick: (depth) => onPick(byDepth[depth]),
  };
}
