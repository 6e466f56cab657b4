// The instruction editor. An image comes from a box dragged on a camera, from a photo or from a sketch.
const sketchCanvas = getElement("sketch");
const sketchContext = sketchCanvas.getContext("2d");

let instructionImages = []; // base64 JPEGs
let isSketching = false;
let cropDrag = null;

function renderInstructionImages() {
  const figures = instructionImages.map((jpeg, index) =>
    createFigure(createElement("img", { src: `data:image/jpeg;base64,${jpeg}`, alt: "" }), `{${index + 1}}`),
  );
  getElement("instruction-images").replaceChildren(...figures);
}

function renderInstruction(instruction) {
  instructionImages = instruction.images;
  getElement("instruction-text").value = instruction.text;
  renderInstructionImages();
}

async function showResponseError(response) {
  getElement("instruction-error").textContent = response.ok ? "" : await response.text();
}

// A new image fills the first placeholder, or replaces a fixed task's only image, or else is inserted at the cursor.
async function addImage(blob) {
  const response = await fetch("image", { method: "POST", body: blob });
  await showResponseError(response);
  if (!response.ok) return;
  const jpeg = await response.json();
  instructionImages.push(jpeg);
  const input = getElement("instruction-text");
  const reference = `{${instructionImages.length}}`;
  const existingReferences = input.value.match(/\{\d+\}/g) ?? [];
  if (input.value.includes("{}")) {
    input.value = input.value.replace("{}", reference);
  } else if (existingReferences.length === 1 && state.instruction?.is_task_fixed) {
    input.value = input.value.replace(existingReferences[0], reference);
  } else {
    input.setRangeText(` ${reference} `, input.selectionStart, input.selectionEnd, "end");
  }
  renderInstructionImages();
}

// Returns the pointer's [x, y] as fractions of the element's size, clamped to [0, 1].
function getRelativePosition(event, element) {
  const bounds = element.getBoundingClientRect();
  const clamp = (fraction) => Math.min(1, Math.max(0, fraction));
  return [clamp((event.clientX - bounds.left) / bounds.width), clamp((event.clientY - bounds.top) / bounds.height)];
}

getElement("cameras").onpointerdown = (event) => {
  if (event.target.tagName !== "IMG" || getElement("instruction-form").hidden) return;
  event.preventDefault();
  cropDrag = {
    image: event.target,
    start: getRelativePosition(event, event.target),
    pageStart: [event.pageX, event.pageY],
  };
};

document.addEventListener("pointermove", (event) => {
  if (!cropDrag) return;
  const [x, y] = cropDrag.pageStart;
  getElement("crop-box").hidden = false;
  Object.assign(getElement("crop-box").style, {
    left: `${Math.min(x, event.pageX)}px`,
    top: `${Math.min(y, event.pageY)}px`,
    width: `${Math.abs(event.pageX - x)}px`,
    height: `${Math.abs(event.pageY - y)}px`,
  });
});

document.addEventListener("pointerup", async (event) => {
  isSketching = false;
  if (!cropDrag) return;
  const { image, start } = cropDrag;
  const end = getRelativePosition(event, image);
  cropDrag = null;
  getElement("crop-box").hidden = true;
  const frame = await createImageBitmap(await fetchBlob(`camera/${image.alt}`));
  const frameSize = [frame.width, frame.height];
  const [left, top] = frameSize.map((size, axis) => size * Math.min(start[axis], end[axis]));
  const [width, height] = frameSize.map((size, axis) => Math.round(size * Math.abs(start[axis] - end[axis])));
  if (!width || !height) return;
  const cropCanvas = createElement("canvas", { width, height });
  cropCanvas.getContext("2d").drawImage(frame, -left, -top);
  cropCanvas.toBlob(addImage);
});

document.ondragover = (event) => event.preventDefault();
document.ondrop = async (event) => {
  event.preventDefault();
  for (const file of [...event.dataTransfer.files]) await addImage(file);
};
getElement("photo").onchange = async () => {
  for (const file of getElement("photo").files) await addImage(file);
  getElement("photo").value = "";
};

function getSketchPosition(event) {
  return getRelativePosition(event, sketchCanvas).map((fraction) => fraction * sketchCanvas.width);
}

function clearSketch() {
  sketchContext.clearRect(0, 0, sketchCanvas.width, sketchCanvas.height);
}

sketchCanvas.onpointerdown = (event) => {
  isSketching = true;
  const strokeStyle = getElement("sketch-color").value;
  Object.assign(sketchContext, { strokeStyle, lineWidth: 8, lineCap: "round", lineJoin: "round" });
  sketchContext.beginPath();
  sketchContext.moveTo(...getSketchPosition(event));
};
sketchCanvas.onpointermove = (event) => {
  if (!isSketching) return;
  sketchContext.lineTo(...getSketchPosition(event));
  sketchContext.stroke();
};
getElement("clear-sketch").onclick = (event) => {
  event.currentTarget.blur();
  clearSketch();
};
getElement("add-sketch").onclick = (event) => {
  event.currentTarget.blur();
  sketchCanvas.toBlob(addImage);
  clearSketch();
};

getElement("instruction-form").onsubmit = async (event) => {
  event.preventDefault();
  document.activeElement.blur();
  const text = getElement("instruction-text").value;
  await showResponseError(await postCommand({ type: "instruction", text, images: instructionImages }));
};
