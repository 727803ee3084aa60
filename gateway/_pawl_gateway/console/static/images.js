// The images of an interaction. Each is fetched with the key and drawn on a canvas, so the page loads no user's URL.

import { path, send } from "./api.js";
import { h } from "./dom.js";

const SMALL = "24rem";

export const images = (record, urls, source) =>
  urls.length > 0 && h("div.row", urls.map((url) => figure(record, url, source)));

function figure(record, url, source) {
  const caption = h("figcaption.muted.small", source);
  const element = h("figure", caption);
  Object.assign(element.style, { margin: 0, maxWidth: "100%" });
  const show = async () => element.prepend(await drawn(path`admin/interactions/${record.id}/images/${url}`, source));
  if (String(url).startsWith("pawl-image:")) onceSeen(element, () => show().catch(({ message }) => say(message)));
  else say("Pawl never had this image.");
  return element;

  function say(why) {
    caption.append(`: ${why}`);
  }
}

/** A long conversation can have hundreds of screenshots. */
function onceSeen(element, act) {
  new IntersectionObserver((entries, observer) => {
    if (!entries.some((each) => each.isIntersecting)) return;
    observer.disconnect();
    act();
  }).observe(element);
}

async function drawn(url, source) {
  const bitmap = await createImageBitmap(await (await send("GET", url)).blob());
  const canvas = h("canvas", { width: bitmap.width, height: bitmap.height, role: "img", "aria-label": source });
  Object.assign(canvas.style, { display: "block", maxWidth: "100%", maxHeight: SMALL });
  canvas.getContext("2d").drawImage(bitmap, 0, 0);
  bitmap.close();
  const button = h("button", { type: "button", "aria-label": "Enlarge or shrink", title: "Enlarge or shrink" }, canvas);
  Object.assign(button.style, { display: "block", maxWidth: "100%", padding: 0, border: 0, borderRadius: 0 });
  button.addEventListener("click", () => (canvas.style.maxHeight = canvas.style.maxHeight ? "" : SMALL));
  return button;
}
