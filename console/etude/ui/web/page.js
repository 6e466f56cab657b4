// Renders the console's state and the episode browser. Server data is always set as text, never as markup.
const ROWS_PER_PAGE = 100;
const POLL_INTERVAL_MS = 200;
const RELABEL_REFRESH_DELAY_MS = 300;
const OUTCOME_COLUMN_INDEX = 3;
const KEY_NAMES = { " ": "space", ArrowUp: "up", ArrowDown: "down", ArrowLeft: "left", ArrowRight: "right" };

let state = { keys: {} };
let episodes = [];
let visibleRowCount = ROWS_PER_PAGE;
let selectedEpisode = null;

const getElement = (id) => document.getElementById(id);

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function createFigure(element, caption) {
  return createElement("figure", {}, element, createElement("figcaption", {}, caption));
}

async function fetchOrThrow(path) {
  const response = await fetch(path);
  if (!response.ok) throw new Error(await response.text());
  return response;
}

const fetchJson = async (path) => (await fetchOrThrow(path)).json();
const fetchBlob = async (path) => (await fetchOrThrow(path)).blob();
const postCommand = (command) => fetch("command", { method: "POST", body: JSON.stringify(command) });
const sendKeyPress = (action) => postCommand({ type: "key", action });

// Draws `points`, whose x values ascend from 0 and whose y values are in [0, 1], in a 300 x 100 view box.
function drawPlot(id, points) {
  const maxX = points.at(-1)?.[0] || 1;
  getElement(id).setAttribute("points", points.map(([x, y]) => `${5 + (290 * x) / maxX},${95 - 90 * y}`).join(" "));
}

function createKeyButton([action, [key, hint]]) {
  const button = createElement("button", { name: action }, createElement("b", {}, key), ` ${hint}`);
  button.onclick = () => {
    button.blur(); // a button that kept the focus would be pressed again by the next Space or Enter
    sendKeyPress(action);
  };
  return button;
}

function renderState(nextState) {
  const hasChanged = (name) => JSON.stringify(nextState[name]) !== JSON.stringify(state[name]);
  for (const name of ["heading", "warning", "prompt", "message"]) getElement(name).textContent = nextState[name];
  getElement("stop-reason").textContent = nextState.stop_reason;
  getElement("live").hidden = !nextState.services.length;
  const statusLines = [nextState.arm, nextState.policy, nextState.timing, ...nextState.services];
  getElement("status").textContent = statusLines.filter(Boolean).join("\n");
  const minutes = nextState.curve.at(-1)?.[0].toFixed(1);
  const successPercent = Math.round(100 * nextState.success);
  getElement("success").textContent = minutes ? `Success: ${successPercent}%, over ${minutes} robot minutes` : "Success";
  drawPlot("progress", [...nextState.progress.entries()]);
  drawPlot("curve", nextState.curve);
  if (hasChanged("keys")) getElement("keys").replaceChildren(...Object.entries(nextState.keys).map(createKeyButton));
  if (hasChanged("cameras")) {
    const figures = nextState.cameras.map((name) => createFigure(createElement("img", { alt: name }), name));
    getElement("cameras").replaceChildren(...figures);
  }
  for (const image of getElement("cameras").querySelectorAll("img")) {
    if (image.complete) image.src = `camera/${image.alt}?${Date.now()}`;
  }
  getElement("instruction-form").hidden = !nextState.instruction;
  if (nextState.instruction && hasChanged("instruction")) renderInstruction(nextState.instruction);
  if (hasChanged("labels")) refreshEpisodes();
  state = nextState;
}

async function pollState() {
  try {
    renderState(await fetchJson("state"));
    getElement("disconnected").hidden = true;
  } catch {
    getElement("disconnected").hidden = false;
  }
  setTimeout(pollState, POLL_INTERVAL_MS);
}

function createEpisodeRow(row) {
  const values = [row.episode, row.instruction, row.purpose, row.outcome, row.seconds.toFixed(1), row.operator_steps];
  const cells = values.map((value, index) =>
    createElement("td", { className: index === OUTCOME_COLUMN_INDEX ? value : "" }, String(value)),
  );
  const className = row.episode === selectedEpisode ? "selected" : "";
  return createElement("tr", { className, onclick: () => selectEpisode(row) }, ...cells);
}

function renderEpisodeRows() {
  getElement("rows").replaceChildren(...episodes.slice(0, visibleRowCount).map(createEpisodeRow));
  getElement("show-older").hidden = visibleRowCount >= episodes.length;
}

async function refreshEpisodes() {
  episodes = (await fetchJson("episodes")).reverse();
  renderEpisodeRows();
}

async function selectEpisode(row) {
  selectedEpisode = row.episode;
  renderEpisodeRows();
  const { cameras, progress } = await fetchJson(`episodes/${row.episode}`);
  // A blob is seekable without range requests.
  const videoBlobs = await Promise.all(cameras.map((name) => fetchBlob(`episodes/${row.episode}/${name}`)));
  if (selectedEpisode !== row.episode) return;
  for (const video of getElement("videos").querySelectorAll("video")) URL.revokeObjectURL(video.src);
  const figures = videoBlobs.map((blob, index) => {
    const properties = { src: URL.createObjectURL(blob), controls: true, muted: true, autoplay: true };
    return createFigure(createElement("video", properties), cameras[index]);
  });
  getElement("videos").replaceChildren(...figures);
  getElement("episode-title").textContent = `${row.episode}: ${row.instruction}`;
  getElement("episode-progress-caption").textContent = progress.length
    ? "The reward's progress"
    : "The reward has not scored it";
  drawPlot("episode-progress", [...progress.entries()]);
  getElement("episode-details").hidden = false;
  getElement("episode-details").scrollIntoView({ block: "nearest" });
}

for (const outcome of ["success", "failure", "discarded"]) {
  const button = createElement("button", { name: outcome }, outcome);
  button.onclick = async () => {
    button.blur();
    const response = await postCommand({ type: "label", episode: selectedEpisode, outcome });
    if (!response.ok) getElement("episode-title").textContent = await response.text();
    setTimeout(refreshEpisodes, RELABEL_REFRESH_DELAY_MS);
  };
  getElement("labels").append(button);
}

getElement("show-older").onclick = () => {
  visibleRowCount += ROWS_PER_PAGE;
  renderEpisodeRows();
};

document.onkeydown = (event) => {
  const key = KEY_NAMES[event.key] ?? event.key.toLowerCase();
  const action = Object.keys(state.keys).find((name) => state.keys[name][0] === key);
  // Text that is typed into the instruction must not control the arm.
  const isTextInput = event.target === getElement("instruction-text");
  if (!action || isTextInput || event.ctrlKey || event.altKey || event.metaKey) return;
  event.preventDefault();
  if (!event.repeat) sendKeyPress(action);
};

document.addEventListener("DOMContentLoaded", pollState);
