// Fills the drop-down menus.
import { withKey } from "./dom.js";
import { patch } from "./patch.js";

const isMenuOpen = (select) => select.matches(CSS.supports("selector(:open)") ? ":open" : ":focus");

// A menu that the reader has open is updated only when it loses the focus.
export function setOptions(select, options, chosen = "") {
  select.onblur = null;
  if (isMenuOpen(select) && select.dataset.chosen === chosen) {
    select.onblur = () => setOptions(select, options, chosen);
    return;
  }
  patch(
    select,
    options.map(([value, label]) => withKey(new Option(label, value), value)),
  );
  select.value = options.some(([value]) => value === chosen) ? chosen : "";
  select.dataset.chosen = chosen;
  select.title = select.selectedOptions[0]?.text ?? "";
}
