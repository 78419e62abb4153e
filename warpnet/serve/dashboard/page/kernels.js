function drawProfile(profile, index = profile.passes.length - 1) {
  const pass = profile.passes[index], share = row => row.count * row.seconds / pass.op_seconds;
  const figure = (value, label) => html("div", {}, html("b", {}, value), faint(label));
  const kinds = profile.passes.map((each, place) => [place, each.title]);
  const columns = [
    ["#", (_, place) => faint(place + 1)],
    ["Op", row => [row.name, " ", faint(row.shape)]],
    ["Kernel", row => row.kernels.join(", "), "code"],
    ["Runs", row => row.count, "number"],
    ["Each", row => duration(row.seconds), "number"],
    ["Share of time", row => [percent(share(row)), bar(share(row), row.bound)], "number"],
    ["FLOPs", row => amount(row.flops), "number"],
    ["Bytes", row => size(row.bytes), "number"],
    ["FLOPs/byte", row => amount(row.intensity), "number"],
    ["Bound", row => html("span", {class: row.bound}, row.bound)],
    ["Of roofline", row => percent(row.roofline_share), "number"],
  ];
  // The profiler writes this with an XML library, from op names and numbers alone.
  const roofline = new DOMParser().parseFromString(pass.roofline, "image/svg+xml").documentElement;
  refill($("profile"),
    html("div", {class: "row"},
      html("span", {class: "choices"}, choices(kinds, index, place => drawProfile(profile, place))),
      faint(`${profile.model} on ${pass.ceilings.device}, at ${clock(profile.at)}`)),
    html("div", {class: "figures"},
      figure(duration(pass.graph_seconds), "whole graph"), figure(duration(pass.op_seconds), "sum of its ops"),
      figure(percent(pass.flop_utilisation), "of compute"), figure(percent(pass.bandwidth_utilisation), "of bandwidth")),
    html("div", {class: "scroll"}, html("table", {}, tableRows(columns, pass.rows))),
    html("div", {class: "scroll"}, roofline));
}

$("kernels").onsubmit = async event => {
  event.preventDefault();
  if ($("profile-run").ariaDisabled === "true") return;
  const sizes = {batch: Number($("profile-batch").value), length: Number($("profile-length").value) || null};
  Object.assign($("profile-run"), {ariaDisabled: "true", textContent: "Measuring…"});
  await attempt("profile-error", "dashboard/profile", {model: $("profile-model").value, ...sizes});
  Object.assign($("profile-run"), {ariaDisabled: "false", textContent: "Profile"});
};
