let drawnModels = "";

// Rows are rebuilt only when a model changes, so that a click is not lost.
function drawModels() {
  const now = JSON.stringify([state.models, state.devices]);
  if (now !== drawnModels) {
    drawnModels = now;
    refill($("models"), ...state.models.map(model => {
      const move = device => attempt("move-error", "dashboard/move", {model: model.id, device});
      const labels = state.devices.map(device => [device, device === model.moving_to ? `${device}…` : device]);
      const facts = `${model.tasks.join(", ")} · ${model.quantize ?? model.dtype} · ${model.max_tokens.toLocaleString()}\u00a0tokens`;
      return html("div", {class: "model"},
        html("div", {}, html("b", {}, model.id), html("div", {class: "faint"}, facts)),
        html("div", {class: "rate"}),
        html("span", {class: "choices", role: "group", "aria-label": `Device of ${model.id}`},
          choices(labels, model.device, move, model.moving_to !== null)));
    }));
  }
  state.samples.at(-1)?.models.forEach((sample, index) => $("models").children[index].children[1].replaceChildren(
    `${amount(sample.requests)} req/s`, html("div", {class: "faint"}, `${amount(sample.read + sample.generated)} tokens/s`)));
}

function meter(label, value, limit, format, showLimit = true) {
  const share = value / limit, known = value !== null && limit !== null;
  return html("div", {class: "meter"}, html("div", {class: "faint"}, label),
    html("b", {}, value === null ? "–" : format(value)), known && showLimit ? faint(` of ${format(limit)}`) : null,
    bar(known ? share : 0, label !== "Busy" && share > 0.85 ? "amber" : "blue"));
}

function drawHardware() {
  const {host, gpus} = state.samples.at(-1) ?? {};
  if (!host) return;
  const whole = unit => value => Math.round(value) + unit;
  const group = (name, part, ...more) => html("div", {}, name, html("div", {class: "meters"},
    meter("Busy", part.busy, 100, whole("%"), false), meter("Memory", part.memory, part.memory_limit, size), more));
  $("hardware").replaceChildren(
    ...gpus.map(gpu => group(gpu.name ?? "GPU", gpu,
      meter("Temperature", gpu.celsius, 100, whole(" °C"), false), meter("Power", gpu.watts, gpu.watts_limit, whole(" W")))),
    group(["This process ", faint(`on ${host.cores} CPU cores${gpus.length ? "" : "; NVML finds no GPU"}`)], host));
}

function drawLog() {
  const colour = status => status === 200 ? "green" : status === 499 ? "faint" : status < 500 ? "amber" : "red";
  const columns = [
    ["Time", entry => faint(clock(entry.at))],
    ["Status", entry => html("span", {class: colour(entry.status)}, `${entry.status} ${entry.code.replaceAll("_", " ")}`)],
    ["Route", entry => entry.route, "code"],
    ["Model", entry => entry.model],
    ["Inputs", entry => entry.inputs || "", "number"],
    ["Tokens in", entry => entry.input_tokens || "", "number"],
    ["Tokens out", entry => entry.output_tokens || "", "number"],
    ["First token", entry => entry.first_token_seconds ? duration(entry.first_token_seconds) : "", "number"],
    ["Total", entry => entry.seconds ? duration(entry.seconds) : "", "number"],
    ...state.logsText ? [["Text", entry => html("span", {title: entry.text ?? ""}, entry.text)]] : [],
  ];
  const entries = state.pausedEntries ?? state.entries;
  const rows = entries.filter(entry => !$("log-errors").checked || entry.status !== 200).slice(-100).reverse();
  $("log").replaceChildren(...tableRows(columns, rows));
  if (!rows.length) $("log").tBodies[0].append(html("tr", {}, html("td", {class: "empty", colspan: columns.length}, "None yet.")));
}

function eraseText() {
  for (const entry of [...state.entries, ...state.pausedEntries ?? []]) entry.text = null;
}

function draw() {
  drawCharts();
  drawModels();
  drawHardware();
  if (!state.pausedEntries) drawLog();
}

function listModels(models) {
  const options = () => models.map(model => html("option", {value: model.id}, model.id));
  $("filter").replaceChildren(html("option", {}, "All models"), ...options());
  $("trial-model").replaceChildren(...options());
  $("profile-model").replaceChildren(...options());
  chooseTask();
}

function update(news) {
  const names = models => JSON.stringify(models.map(model => [model.id, model.tasks]));
  const renamed = names(news.models) !== names(state.models), minutes = Math.floor(news.uptime / 60);
  Object.assign(state, {models: news.models, devices: news.devices});
  state.samples = [...state.samples, ...news.samples].slice(-300);
  state.entries = [...state.entries, ...news.entries].slice(-200);
  if (!news.logs_text) eraseText();
  if (news.logs_text !== state.logsText) {
    state.logsText = news.logs_text;
    drawLog(); // even if it is paused, or the tab is hidden
  }
  if (renamed) listModels(news.models);
  if (news.profile) drawProfile(news.profile);
  $("about").textContent = `${news.version} · up ${minutes >= 60 ? `${Math.floor(minutes / 60)} h ` : ""}${minutes % 60} min`;
  $("log-text").checked = news.logs_text;
  $("board").hidden = $("view").hidden = false;
  if (!document.hidden) draw();
}

// The server sends its history again, and may have erased users' text in the meantime.
function forgetHistory() {
  eraseText();
  Object.assign(state, {samples: [], entries: []});
  drawLog();
}

$("log-errors").onchange = drawLog;
$("log-pause").onchange = () => {
  state.pausedEntries = $("log-pause").checked ? state.entries : null;
  drawLog();
};
$("log-text").onchange = () => attempt("log-error", "dashboard/log-text", {enabled: $("log-text").checked});
document.onvisibilitychange = draw;
