const trial = {task: null, messages: [], running: null};
const EXAMPLES = {
  chat: "Why is the sky blue?",
  generate: "Once upon a time",
  embed: "Bears sleep through the winter.\nSome animals hibernate.\nThe stock market fell.",
  rerank: "The stock market fell.\nBears sleep through the winter.\nSwallows fly south in autumn.",
  classify: "A fine film, and over too soon.",
};
const HINTS = {
  chat: "Say something. Enter sends it, and the reply streams in here.",
  generate: "Write the start of a text, and the model continues it.",
  embed: "One text on each line. Each is compared with the first.",
  rerank: "A query, then one document on each line.",
  classify: "The likeliest labels appear here.",
};
const output = $("trial-output");
const triedModel = () => state.models[$("trial-model").selectedIndex];
const typed = id => $(id).value || $(id).placeholder;
const lines = () => typed("trial-text").split("\n").filter(line => line.trim());

function chooseTask(task = triedModel().tasks[0]) {
  const {tasks, takes_images: images} = triedModel();
  trial.running?.abort();
  Object.assign(trial, {task, messages: []});
  $("trial-tasks").replaceChildren(...choices(tasks.map(name => [name, name]), task, chooseTask));
  $("trial-query").hidden = task !== "rerank";
  $("trial-sampling").hidden = task !== "chat" && task !== "generate";
  $("trial-text").hidden = images;
  $("trial-file").hidden = !images;
  $("trial-text").placeholder = EXAMPLES[task];
  $("trial-figures").textContent = "";
  output.replaceChildren(html("p", {class: "empty"}, images ? "Choose an image." : HINTS[task]));
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done;) {
    const whole = (rest + read.value).split("\n\n");
    rest = whole.pop();
    for (const data of whole.map(event => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("the connection closed before the reply ended");
}

// Streams a reply into `node`, and returns words for its speed.
async function streamInto(node, send, path, fields) {
  const number = id => $(id).value === "" ? null : Number($(id).value), started = performance.now();
  const options = {max_tokens: number("trial-tokens"), temperature: number("trial-temperature")};
  let first, tokens;
  for await (const event of events(await send(path, {...fields, ...options, stream: true, stream_options: {include_usage: true}}))) {
    const following = output.scrollHeight - output.scrollTop - output.clientHeight < 40;
    first ??= performance.now();
    tokens = event.usage?.completion_tokens;
    node.append(event.choices[0]?.delta?.content ?? event.choices[0]?.text ?? "");
    if (following) output.scrollTop = output.scrollHeight;
  }
  const rate = amount(1000 * tokens / (performance.now() - started));
  return `${tokens} tokens, ${rate}/s, first in ${duration((first - started) / 1000)}`;
}

const score = (label, value, share) =>
  html("div", {class: "score"}, html("div", {}, html("span", {}, label), html("b", {}, value.toFixed(4))), bar(share, "green"));

async function chosenImage() {
  const [file] = $("trial-file").files, reader = new FileReader();
  if (!file) throw new Error("choose an image first");
  reader.readAsDataURL(file);
  await new Promise(resolve => { reader.onloadend = resolve; });
  return reader.result;
}

const counted = answer => `${answer.usage.total_tokens} tokens${answer.truncated ? ", cut to fit" : ""}`;

// Each takes a function that posts to the chosen model, fills the output, and returns a few figures.
const TASKS = {
  async chat(send) {
    const {messages} = trial, asked = {role: "user", content: typed("trial-text")};
    const reply = html("div", {class: "said assistant"});
    if (!messages.length) output.replaceChildren();
    output.append(html("div", {class: "said user"}, asked.content), reply);
    output.scrollTop = output.scrollHeight;
    $("trial-text").value = "";
    try {
      return await streamInto(reply, send, "v1/chat/completions", {messages: [...messages, asked]});
    } finally {
      if (reply.textContent) messages.push(asked, {role: "assistant", content: reply.textContent});
      else reply.remove();
    }
  },
  generate(send) {
    const prompt = typed("trial-text"), reply = html("div", {class: "said"}, faint(prompt));
    output.replaceChildren(reply);
    return streamInto(reply, send, "v1/completions", {prompt});
  },
  async embed(send, images) {
    const input = images ? [await chosenImage()] : lines(), answer = await (await send("v1/embeddings", {input})).json();
    const vectors = answer.data.map(item => item.embedding), [first] = vectors, most = Math.max(...first.map(Math.abs)) || 1;
    const dot = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0);
    const cosines = vectors.map(vector => dot(vector, first) / Math.sqrt(dot(vector, vector) * dot(first, first)) || 0);
    output.replaceChildren(
      svg("svg", {class: "vector", viewBox: `-.5 -1 ${first.length} 2`, preserveAspectRatio: "none"},
        svg("path", {d: first.map((value, index) => `M${index} 0V${-value / most}`).join("")})),
      faint(`The first vector's ${first.length} numbers, and each input's cosine with it`),
      ...cosines.map((cosine, index) => score(images ? "The image" : input[index], cosine, cosine)));
    return counted(answer);
  },
  async rerank(send) {
    const documents = lines(), answer = await (await send("v1/rerank", {query: typed("trial-query"), documents})).json();
    const logits = answer.results.some(result => result.relevance_score < 0 || result.relevance_score > 1);
    output.replaceChildren(...answer.results.map(({index, relevance_score: value}) =>
      score(documents[index], value, logits ? 1 / (1 + Math.exp(-value)) : value)));
    return counted(answer);
  },
  async classify(send, images) {
    const answer = await (await send("classify", {input: images ? await chosenImage() : typed("trial-text"), top_k: 5})).json();
    const ranked = Object.entries(answer.data[0].scores).sort((a, b) => b[1] - a[1]);
    output.replaceChildren(...ranked.map(([label, value]) => score(label, value, value)));
    return counted(answer);
  },
};

$("trial").onsubmit = async event => {
  event.preventDefault();
  if (trial.running) return trial.running.abort();
  const {id, takes_images: images} = triedModel(), started = performance.now(), streams = !$("trial-sampling").hidden;
  const {signal} = trial.running = new AbortController();
  $("trial-run").textContent = "Stop";
  $("trial-figures").textContent = "";
  try {
    const figures = await TASKS[trial.task]((path, body) => post(path, {model: id, ...body}, signal), images);
    $("trial-figures").textContent = streams ? figures : `${figures}, ${duration((performance.now() - started) / 1000)}`;
  } catch (error) {
    if (!signal.aborted) output[streams ? "append" : "replaceChildren"](html("p", {class: "error"}, error.message));
    output.scrollTop = output.scrollHeight;
  }
  trial.running = null;
  $("trial-run").textContent = "Run";
};
$("trial-text").onkeydown = event => {
  if (event.key !== "Enter" || event.isComposing) return;
  if (!(event.ctrlKey || event.metaKey || (trial.task === "chat" && !event.shiftKey))) return;
  event.preventDefault();
  if (!trial.running) $("trial").requestSubmit();
};
$("trial-model").onchange = () => chooseTask();
$("trial-clear").onclick = () => chooseTask(trial.task);
