// The server speaks every second. After a short silence the page says so, and after a long one it connects afresh.
const SILENCE_MS = 4000, GIVE_UP_MS = 30000, RETRY_MS = 1500;
const link = {connection: null, timers: []};

function showLink(words, colour) {
  if ($("link").textContent === words) return;
  Object.assign($("link"), {textContent: words, className: `pill ${colour}`});
  $("board").classList.toggle("stale", words !== "Live");
  if (words === "Live") for (const message of document.querySelectorAll(".offline")) message.remove();
}

function setTimers(...timers) {
  link.timers.forEach(clearTimeout);
  link.timers = timers;
}

function expectNews() {
  setTimers(setTimeout(() => showLink("Not answering", "red"), SILENCE_MS), setTimeout(connect, GIVE_UP_MS));
}

function reconnect(words = "Reconnecting") {
  showLink(words, "amber");
  setTimers(setTimeout(connect, RETRY_MS));
}

// Ends any earlier connection, so that there is never more than one.
async function connect() {
  link.connection?.abort();
  const {signal} = link.connection = new AbortController();
  expectNews();
  // A WebSocket does not say why it was refused, so an ordinary request asks first.
  const response = await fetch("v1/models", {headers: authorisation(), signal}).catch(() => null);
  const answer = await response?.json().catch(() => null);
  if (signal.aborted) return;
  if (response?.status === 401) return askForKey();
  if (response?.status === 403) return reconnect(answer?.error?.message);
  if (!response?.ok) return reconnect();
  $("unlock").hidden = true;
  openFeed(signal);
}

function openFeed(signal) {
  const address = new URL("dashboard/feed", location.href.split("#")[0]), protocols = ["warpnet"];
  address.protocol = address.protocol.replace("http", "ws");
  if (state.key) protocols.push(`key.${btoa(state.key).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "")}`);
  const socket = new WebSocket(address, protocols);
  signal.onabort = () => socket.close();
  socket.addEventListener("open", forgetHistory, {signal});
  socket.addEventListener("close", () => reconnect(), {signal});
  socket.addEventListener("message", event => {
    expectNews();
    showLink("Live", "green");
    update(JSON.parse(event.data));
  }, {signal});
}

function askForKey() {
  setTimers();
  showLink("Locked", "faint");
  $("key-error").textContent = state.key ? "That is not the key." : "";
  $("board").hidden = $("view").hidden = true;
  $("unlock").hidden = false;
  $("key").select();
}

$("unlock").onsubmit = event => {
  event.preventDefault();
  state.key = $("key").value.trim().replace(/[^!-~]/g, "?"); // a header can hold nothing else, and nor can a key
  sessionStorage.setItem("key", state.key);
  connect();
};
connect();
