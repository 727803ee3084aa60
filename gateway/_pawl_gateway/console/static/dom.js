// Builds elements. A string only ever becomes a text node.

const SVG = "http://www.w3.org/2000/svg";

function filled(element, [first, ...rest]) {
  const hasAttributes = first?.constructor === Object;
  for (const [name, value] of Object.entries(hasAttributes ? first : {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, hasAttributes ? rest : [first, ...rest]);
}

/** Replaces the element's children. Arrays are flattened, and null and false are left out. */
export function fill(element, ...children) {
  element.replaceChildren(
    ...children.flat(Infinity).filter((child) => child != null && child !== false && child !== ""),
  );
  return element;
}

/** `h("p.muted", {title: "…"}, "text", child)`; the attributes are optional. */
export function h(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  const element = filled(document.createElement(tag), parts);
  element.classList.add(...classes.filter(Boolean));
  return element;
}

export const svg = (tag, ...parts) => filled(document.createElementNS(SVG, tag), parts);
