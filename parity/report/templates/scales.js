// An axis: where a value lies between two pixels, and which values are labelled.

function makeScale(values, isLog, from, to, most) {
  const to10 = isLog ? Math.log10 : (value) => value;
  const usable = values.filter((value) => Number.isFinite(to10(value)));
  let low = usable.reduce((a, b) => Math.min(a, b), Infinity);
  let high = usable.reduce((a, b) => Math.max(a, b), -Infinity);
  [low, high] = usable.length ? [to10(low), to10(high)] : [0, 1];
  const margin = (high - low) * 0.03 || (isLog ? 0.5 : Math.abs(low) / 10 || 1);
  [low, high] = [low - margin, high + margin];
  const ticks = isLog
    ? logTicks(low, high, most)
    : evenTicks(low, high, most, usable.every(Number.isInteger));
  return { at: (value) => from + ((to10(value) - low) / (high - low)) * (to - from), ticks };
}

function evenTicks(low, high, most, areWhole) {
  const rough = (high - low) / most;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(areWhole ? 1 : 0, unit * ([1, 2, 5].find((n) => n * unit >= rough) || 10));
  const first = Math.ceil(low / step);
  const length = clamp(Math.floor(high / step) - first + 1, 0, most + 2) || 0;
  return Array.from({ length }, (_, n) => (first + n) * step);
}

function logTicks(low, high, most) {
  if (high - low < 0.7) return evenTicks(10 ** low, 10 ** high, Math.min(most, 5), false);
  if (high - low > 2.2) return evenTicks(low, high, most, true).map((power) => 10 ** power);
  return [0, 1, 2, 3]
    .flatMap((decade) => [1, 2, 5].map((n) => n * 10 ** (Math.floor(low) + decade)))
    .filter((value) => value >= 10 ** low && value <= 10 ** high);
}
