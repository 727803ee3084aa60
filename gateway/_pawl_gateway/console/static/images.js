// The images of an interaction. Each is fetched with the key and drawn on a canvas, so the page loads no user's URL.

import { path, send } from "./api.js";
import { h } from "./dom.js";

const SMALL = "24rem";

export const images = (record, urls, source) =>
  urls.length > 0 && h("div.row", urls.map((url) => figure(() => logged(record, url), source)));

/** Files that have been chosen in this browser. */
export const attachments = (files) =>
  files.length > 0 && h("div.row", files.map((file) => figure(async () => file, file.name)));

/** A file as a part of a chat message. */
export const imagePart = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ type: "image_url", image_url: { url: reader.result } });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Choose it again.`));
    reader.readAsDataURL(file);
  });

async function logged(record, url) {
  if (!String(url).startsWith("pawl-image:")) throw new Error("Pawl never had this image.");
  return (await send("GET", path`admin/interactions/${record.id}/images/${url}`)).blob();
}

function figure(load, source) {
  const caption = h("figcaption.muted.small", source);
  const element = h("figure", caption);
  Object.assign(element.style, { margin: 0, maxWidth: "100%" });
  const show = async () => element.prepend(await drawn(await load(), source));
  onceSeen(element, () => show().catch(({ message }) => caption.append(`: ${message}`)));
  return element;
}

/** A long conversation can have hundreds of screenshots. */
function onceSeen(element, act) {
  new IntersectionObserver((entries, observer) => {
    if (!entries.some((each) => each.isIntersecting)) return;
    observer.disconnect();
    act();
  }).observe(element);
}

async function drawn(blob, source) {
  const bitmap = await createImageBitmap(blob);
  const canvas = h("canvas", { width: bitmap.width, height: bitmap.height, role: "img", "aria-label": source });
  Object.assign(canvas.style, { display: "block", maxWidth: "100%", maxHeight: SMALL });
  canvas.getContext("2d").drawImage(bitmap, 0, 0);
  bitmap.close();
  const button = h("button", { type: "button", "aria-label": "Enlarge or shrink", title: "Enlarge or shrink" }, canvas);
  Object.assign(button.style, { display: "block", maxWidth: "100%", padding: 0, border: 0, borderRadius: 0 });
  button.addEventListener("click", () => (canvas.style.maxHeight = canvas.style.maxHeight ? "" : SMALL));
  return button;
}
