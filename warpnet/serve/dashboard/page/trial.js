const trial = {task: null, messages: [], running: null};
const EXAMPLES = {
  chat: "Why is the sky blue?",
  generate: "Once upon a time",
  embed: "Bears sleep through the winter.\nSome animals hibernate.\nThe stock market fell.",
  rerank: "The stock market fell.\nBears sleep through the winter.\nSwallows fly south in autumn.",
  classify: "A fine film, and over too soon.",
  tag: "Maria Gonzalez joined Siemens in Munich.",
  answer: "Swallows fly south in autumn. Bears sleep through the winter.",
  fill_mask: "Bears sleep through the [MASK].",
  embed_sparse: "Bears sleep through the winter.",
};
const HINTS = {
  chat: "Say something. Enter sends it, and the reply streams in here.",
  generate: "Write the start of a text, and the model continues it.",
  transcribe: "Choose an audio file, and its words appear here.",
  embed: "One text on each line. Each is compared with the first.",
  rerank: "A query, then one document on each line.",
  classify: "The likeliest labels appear here.",
  tag: "The text's entities appear here.",
  answer: "A question, then a text that holds its answer.",
  fill_mask: "Write the model's mask token where it should guess.",
  embed_sparse: "The heaviest tokens of the text's sparse vector appear here.",
};
const output = $("trial-output");
const triedModel = () => state.models[$("trial-model").selectedIndex];
const typed = id => $(id).value || $(id).placeholder;
const lines = () => typed("trial-text").split("\n").filter(line => line.trim());
const note = words => html("p", {class: "note"}, words);

function setRunning(controller) {
  trial.running = controller;
  $("trial-run").textContent = controller ? "Stop" : "Run";
}

function chooseTask(task = triedModel().tasks[0]) {
  const {tasks, takes_images: images} = triedModel();
  trial.running?.abort();
  setRunning(null);
  Object.assign(trial, {task, messages: []});
  refill($("trial-tasks"), ...choices(tasks.map(name => [name, name]), task, chooseTask));
  $("trial-query").hidden = task !== "rerank" && task !== "answer";
  // Hidden fields are disabled too, or a bad value in one would block the form unseen.
  $("trial-sampling").hidden = $("trial-sampling").disabled = task !== "chat" && task !== "generate";
  $("trial-schema").hidden = $("trial-sampling").hidden;
  const hears = task === "transcribe", accept = hears ? "audio/*,video/*" : "image/*";
  $("trial-text").hidden = images || hears;
  $("trial-file").hidden = !images && !hears;
  if ($("trial-file").accept !== accept) Object.assign($("trial-file"), {accept, value: "", ariaLabel: hears ? "Audio file" : "Image"});
  $("trial-text").placeholder = EXAMPLES[task];
  $("trial-figures").textContent = "";
  output.replaceChildren(html("p", {class: "empty"}, images ? "Choose an image." : HINTS[task]));
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read().catch(connectionFailed)).done;) {
    const whole = (rest + read.value).split("\n\n");
    rest = whole.pop();
    for (const data of whole.map(event => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new ConnectionError("The connection closed before the reply ended.");
}

function responseFormat() {
  const text = $("trial-schema").value.trim();
  try {
    return text ? {type: "json_schema", json_schema: {schema: JSON.parse(text)}} : null;
  } catch (error) {
    throw new Error(`the schema is not JSON: ${error.message}`);
  }
}

// The box above a reply that holds its reasoning, if it has any yet.
const reasoningOf = node => node.previousElementSibling?.matches(".reasoning") ? node.previousElementSibling : null;

function addReasoning(node, text) {
  if (!reasoningOf(node)) node.before(html("details", {class: "reasoning", open: ""}, html("summary", {}, "Reasoning")));
  reasoningOf(node).append(text);
}

// Streams a reply into `node`, marks it if it is not whole, and returns words for its speed.
async function streamInto(node, send, path, fields) {
  const number = id => $(id).value === "" ? null : Number($(id).value), started = performance.now();
  const options = {max_tokens: number("trial-tokens"), temperature: number("trial-temperature"), response_format: responseFormat()};
  let first, tokens, hasText = false;
  try {
    for await (const event of events(await send(path, {...fields, ...options, stream: true, stream_options: {include_usage: true}}))) {
      const [choice] = event.choices, text = choice?.delta?.content ?? choice?.text ?? "";
      const following = output.scrollHeight - output.scrollTop - output.clientHeight < 40;
      first ??= performance.now();
      tokens = event.usage?.completion_tokens;
      hasText ||= text !== "";
      if (choice?.delta?.reasoning_content) addReasoning(node, choice.delta.reasoning_content);
      node.append(text);
      if (choice?.finish_reason === "length") node.after(note("Cut at the length limit."));
      else if (choice?.finish_reason && !hasText) node.after(note("The reply is empty."));
      if (following) output.scrollTop = output.scrollHeight;
    }
  } catch (error) {
    if (hasText) node.after(note(error.name === "AbortError" ? "Stopped." : "Cut short by an error."));
    throw error;
  }
  const rate = amount(1000 * tokens / (performance.now() - started));
  return `${tokens} ${tokens === 1 ? "token" : "tokens"}, ${rate}/s, first in ${duration((first - started) / 1000)}`;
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

const answerOf = async request => (await request).json().catch(connectionFailed);
const counted = answer => `${answer.usage.total_tokens} tokens${answer.truncated ? ", cut to fit" : ""}`;

// Each takes a function that posts to the chosen model, fills the output, and returns a few figures.
const TASKS = {
  // The screen and the history always agree: a message that gets no reply leaves both, and goes back to the box.
  async chat(send) {
    const {messages} = trial, box = $("trial-text"), draft = box.value;
    const asked = {role: "user", content: typed("trial-text")};
    const question = html("div", {class: "said user"}, asked.content), reply = html("div", {class: "said assistant"});
    const remember = () => messages.push(asked, {role: "assistant", content: reply.textContent});
    output.append(question, reply);
    output.scrollTop = output.scrollHeight;
    box.value = "";
    try {
      const figures = await streamInto(reply, send, "v1/chat/completions", {messages: [...messages, asked], separate_reasoning: true});
      remember();
      return figures;
    } catch (error) {
      if (reply.textContent) remember();
      else {
        question.remove();
        reasoningOf(reply)?.remove();
        reply.remove();
        box.value = [draft, box.value].filter(Boolean).join("\n");
      }
      throw error;
    }
  },
  generate(send) {
    const prompt = typed("trial-text"), reply = html("div", {class: "said"}, faint(prompt));
    output.append(reply);
    return streamInto(reply, send, "v1/completions", {prompt});
  },
  async transcribe(send) {
    const [file] = $("trial-file").files;
    if (!file) throw new Error("choose an audio file first");
    const answer = await answerOf(send("v1/audio/transcriptions", {file, response_format: "verbose_json"}));
    const place = seconds => `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
    output.replaceChildren(...answer.segments.map(({start, text}) => html("div", {class: "said"}, faint(`${place(start)} `), text)));
    if (!answer.segments.length) output.append(faint("No speech"));
    return `${place(answer.duration)} of ${answer.language ?? "silence"}`;
  },
  async embed(send, images) {
    const input = images ? [await chosenImage()] : lines(), answer = await answerOf(send("v1/embeddings", {input}));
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
    const documents = lines(), answer = await answerOf(send("v1/rerank", {query: typed("trial-query"), documents}));
    const values = answer.results.map(result => result.relevance_score);
    const least = Math.min(...values), most = Math.max(...values), areLogits = least < 0 || most > 1;
    const relative = value => most > least ? 0.05 + 0.95 * (value - least) / (most - least) : 1;
    output.replaceChildren(...answer.results.map(({index, relevance_score: value}) =>
      score(documents[index], value, areLogits ? relative(value) : value)));
    if (areLogits) output.append(faint("These scores are logits, so the bars run from the worst to the best"));
    return counted(answer);
  },
  async classify(send, images) {
    const answer = await answerOf(send("classify", {input: images ? await chosenImage() : typed("trial-text"), top_k: 5}));
    const ranked = Object.entries(answer.data[0].scores).sort((a, b) => b[1] - a[1]);
    output.replaceChildren(...ranked.map(([label, value]) => score(label, value, value)));
    return counted(answer);
  },
  async tag(send) {
    const answer = await answerOf(send("tag", {input: typed("trial-text")})), {entities} = answer.data[0];
    output.replaceChildren(...entities.map(it => score(`${it.text} (${it.label})`, it.score, it.score)));
    if (!entities.length) output.append(faint("No entities"));
    return counted(answer);
  },
  async answer(send) {
    const answer = await answerOf(send("answer", {question: typed("trial-query"), context: typed("trial-text")}));
    output.replaceChildren(...answer.data.map(it => score(it.answer, it.score, it.score)));
    return counted(answer);
  },
  async fill_mask(send) {
    const answer = await answerOf(send("fill_mask", {input: typed("trial-text")}));
    output.replaceChildren(...answer.data[0].masks.flatMap((mask, index) => [
      faint(`Mask ${index + 1}`),
      ...Object.entries(mask).sort((a, b) => b[1] - a[1]).map(([token, value]) => score(token, value, value))]));
    return counted(answer);
  },
  async embed_sparse(send) {
    const [weights] = await answerOf(send("embed_sparse", {inputs: typed("trial-text")}));
    const heaviest = weights.toSorted((a, b) => b.value - a.value).slice(0, 10);
    const tokens = await Promise.all(heaviest.map(({index}) => answerOf(send("detokenize", {tokens: [index]}))));
    output.replaceChildren(...heaviest.map(({value}, place) => score(tokens[place].prompt, value, value / heaviest[0].value)));
    return `${weights.length} tokens have a weight`;
  },
};

// A chat keeps its turns. Anything else on show belongs to an earlier input.
function clearOutput() {
  if (!trial.messages.length) output.replaceChildren();
  for (const error of output.querySelectorAll(".error")) error.remove();
  $("trial-figures").textContent = "";
}

$("trial").onsubmit = async event => {
  event.preventDefault();
  if (trial.running) return;
  const {id, takes_images: images} = triedModel(), started = performance.now(), streams = !$("trial-sampling").hidden;
  const run = new AbortController();
  let figures = "", failure = null;
  setRunning(run);
  clearOutput();
  try {
    figures = await TASKS[trial.task]((path, body) => post(path, {model: id, ...body}, run.signal), images);
    if (!streams) figures += `, ${duration((performance.now() - started) / 1000)}`;
  } catch (error) {
    failure = error;
  }
  if (trial.running !== run) return; // another task or model has been chosen
  setRunning(null);
  $("trial-figures").textContent = figures;
  if (!failure) return;
  if (!run.signal.aborted) output.append(html("p", {class: "error"}, errorMessage(failure)));
  else $("trial-figures").textContent = "Stopped";
  if (!output.children.length) output.append(html("p", {class: "empty"}, "Stopped before there was a result."));
  output.scrollTop = output.scrollHeight;
};
// Stopping submits nothing, so it works whatever the fields hold.
$("trial-run").onclick = event => {
  if (!trial.running) return;
  event.preventDefault();
  trial.running.abort();
};
$("trial-text").onkeydown = event => {
  if (event.key !== "Enter" || event.isComposing) return;
  if (!(event.ctrlKey || event.metaKey || (trial.task === "chat" && !event.shiftKey))) return;
  event.preventDefault();
  $("trial").requestSubmit();
};
$("trial-model").onchange = () => chooseTask();
$("trial-clear").onclick = () => chooseTask(trial.task);
