// What the pack's scripts share.

export const isOurs = (node) => Boolean(node.comfyClass?.startsWith("H3Pool"));
export const promptBoxes = (node) => node.widgets.filter((widget) => widget.type === "customtext");

// Make a DOM element. A string among the children becomes text, never HTML, and an empty child is left out.
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}
