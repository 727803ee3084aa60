// Makes fields from a JSON Schema, and reads their value back. The gateway checks what these do not, such as patterns.

import { h } from "./dom.js";
import { hasEdits } from "./redraw.js";

const MAX_DEPTH = 4;

/** Like `JSON.parse`, but an integer that is too large for a number keeps its digits, where the browser allows. */
export const parseExactly = (text) =>
  JSON.parse(text, (_, value, read) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) && JSON.rawJSON ? JSON.rawJSON(read.source) : value,
  );

export const isObject = (value) => value != null && Object.getPrototypeOf(value) === Object.prototype;
const own = (object, name) => (Object.hasOwn(object, name) ? object[name] : undefined);
const shown = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? ""));

const isBlank = (element) =>
  [...element.querySelectorAll("input, select, textarea")].every((each) =>
    each.type === "checkbox" ? !each.checked : !each.value.trim(),
  );

/** Follows references, and reads a union of one type and null as that type. */
function resolved(schema, root, depth = 0) {
  if (!isObject(schema) || depth > MAX_DEPTH) return {};
  const { $ref: pointer, anyOf, oneOf, allOf, ...rest } = schema;
  const branches = (anyOf ?? oneOf ?? allOf ?? []).map((each) => resolved(each, root, depth + 1));
  if (pointer?.startsWith("#/")) {
    const target = pointer.split("/").reduce((at, name) => (name === "#" ? at : at?.[name]), root);
    branches.push(resolved(target, root, depth + 1));
  }
  const real = branches.filter((each) => each.type !== "null");
  const listed = real.length > 1 && real.every((each) => each.enum) && { enum: real.flatMap((each) => each.enum) };
  const merged = { ...(real.length === 1 ? real[0] : listed), ...rest };
  const types = [merged.type ?? []].flat();
  const [type, ...others] = types.length > 1 ? types.filter((each) => each !== "null") : types;
  const values =
    "const" in merged ? [merged.const] : type === "boolean" && !others.length ? [true, false] : merged.enum;
  const nullable = merged.nullable || real.length < branches.length || types.includes("null");
  return { ...merged, type: others.length ? undefined : type, enum: values, nullable };
}

// Each kind of field is `{control, hint, read}`. `read` is called unless it is blank, and throws what is wrong.

function choice({ enum: values }, given) {
  const at = values.findIndex((value) => shown(value) === shown(given));
  const option = (text, index) => h("option", { value: index, selected: index === at }, text);
  const isStray = at < 0 && given != null;
  const control = h(
    "select",
    h("option", { value: "" }),
    values.map((value, index) => option(shown(value), index)),
    isStray && option(`${shown(given)} (not allowed)`, -1),
  );
  const read = () => {
    if (control.value === "-1") throw new Error(`should be one of ${values.map(shown).join(", ")}`);
    return values[control.value];
  };
  return { control, read };
}

function choices({ enum: values }, given) {
  const boxes = values.map((value) => h("input", { type: "checkbox", checked: given?.includes(value) }));
  const labels = boxes.map((box, at) => h("label.choice", box, shown(values[at])));
  const read = () => values.filter((_, at) => boxes[at].checked);
  return { control: h("div.row", labels), isGroup: true, read };
}

function typed(text, hint, parse, kind = "") {
  const control = h(`textarea.${kind}`, { rows: Math.min(text.split("\n").length, 6) }, text);
  return { control, hint, read: () => parse(control.value.trim()) };
}

function number({ type, minimum: least, maximum: most }, given) {
  const range = [least != null && `at least ${least}`, most != null && `at most ${most}`].filter(Boolean);
  const hint = [type === "integer" ? "a whole number" : "a number", ...range].join(", ");
  const form = type === "integer" ? /^-?(0|[1-9]\d*)$/ : /^-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?$/i;
  return typed(shown(given ?? undefined), hint, (entered) => {
    const text = entered.normalize("NFKC"); // A Japanese keyboard gives full-width digits.
    if (!form.test(text) || Number(text) < (least ?? -Infinity) || Number(text) > (most ?? Infinity))
      throw new Error(`should be ${hint}`);
    return parseExactly(text);
  });
}

function json(given, hint = "JSON") {
  const parse = (text) => {
    try {
      return parseExactly(text);
    } catch (error) {
      throw new Error(`is not JSON: ${error.message}`);
    }
  };
  return typed(JSON.stringify(given, null, 2) ?? "", hint, parse, "code");
}

function kindOf(schema, given, root, path) {
  const items = schema.type === "array" && resolved(schema.items, root);
  const isLines = given == null || (Array.isArray(given) && given.every((each) => !shown(each).includes("\n")));
  if (schema.enum) return choice(schema, given);
  if (schema.type === "string") return typed(shown(given ?? undefined), schema.format, String);
  if (["integer", "number"].includes(schema.type)) return number(schema, given);
  if (items?.enum && isLines) return choices(items, given);
  if (items?.type === "string" && isLines)
    return typed((given ?? []).map(shown).join("\n"), "one on each line", (text) => text.split(/\s*\n\s*/));
  if (schema.properties && path.length < MAX_DEPTH && (given == null || isObject(given))) {
    const { element, read } = fieldsOf(schema, given ?? {}, root, path);
    return { control: element, isGroup: true, isNested: true, read };
  }
  return json(given);
}

function field(schema, given, root, path, isRequired) {
  const kind = schema ? kindOf(schema, given, root, path) : json(given, "not a field of this tool");
  const hints = [!isRequired && schema && "optional", kind.hint].filter(Boolean).join(", ");
  const title = [h("code", path.at(-1)), hints && ` (${hints})`, schema?.description && ` ${schema.description}`];
  if (!kind.isGroup) kind.control.ariaLabel = path.join(".");
  const element = kind.isGroup
    ? h("fieldset", h("legend", title), kind.control)
    : h("label", h("span", title), kind.control);

  function read() {
    const [isUntouched, isEmpty] = [!hasEdits(element), isBlank(element)];
    if (isEmpty && isUntouched && given !== undefined) return given;
    if (isEmpty && !isRequired) return undefined;
    if (isEmpty && (schema.nullable || schema.type === "array")) return schema.nullable ? null : [];
    if (kind.isNested) return kind.read();
    try {
      if (isEmpty)
        throw new Error(schema.enum ? `is required: one of ${schema.enum.map(shown).join(", ")}` : "is required");
      const value = kind.read();
      // What nobody has touched stays exactly as it was, white space included.
      return isUntouched && typeof value === typeof given ? given : value;
    } catch (error) {
      kind.control.focus();
      throw new Error(`\`${path.join(".")}\` ${error.message}.`);
    }
  }
  return { element, read };
}

function fieldsOf({ properties, required }, given, root, path) {
  const fields = [...new Set([...Object.keys(properties), ...Object.keys(given)])].map((name) => {
    const schema = Object.hasOwn(properties, name) ? resolved(properties[name], root) : null;
    return [name, field(schema, own(given, name), root, [...path, name], schema && [required].flat().includes(name))];
  });
  const read = () =>
    Object.fromEntries(fields.map(([name, each]) => [name, each.read()]).filter(([, value]) => value !== undefined));
  return {
    element: h(
      "div.stack.tight",
      fields.map(([, each]) => each.element),
    ),
    read,
  };
}

/** The fields of an object's schema, filled from `given`. `read` returns the object, or throws what is wrong. */
export function schemaFields(schema, given = {}) {
  const whole = resolved(schema, schema);
  if (whole.properties) return fieldsOf(whole, given, schema, []);
  // A schema that lists no fields allows any.
  return field({}, given, schema, ["arguments"], true);
}
