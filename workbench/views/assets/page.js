// Shows the page that Python drew, reports what the reader does, and shows whether the kernel has heard it.
//
// data-action, data-value   what a click or a field asks for
// data-key                  what a field or a row of controls belongs to; it is sent with the value
// data-saves                a row of controls that write to a file, and show whether they have
// data-applies, data-cancels   the buttons of the textarea in the same card

const FIELDS = "input, select, textarea";
const NATIVE = `${FIELDS}, button`;
const KEYS = { ArrowLeft: "left", ArrowRight: "right", ArrowUp: "up", ArrowDown: "down" };
const ENDED = ["starting", "restarting", "autorestarting", "terminating", "dead"];

// ---- Updating in place, so that focus, selection and scroll positions stay

const kind = (node) => `${node.nodeName} ${node.dataset?.action ?? node.getAttribute?.("class")}`;

function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) return void (old.nodeValue = fresh.nodeValue);
  const readers = { DETAILS: "open", TEXTAREA: "style" }[old.nodeName]; // The attribute that the reader sets.
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== readers && name !== "tabindex") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  morphChildren(old, fresh);
}

function morphChildren(parent, fresh) {
  const surplus = new Map(); // For each kind, how many more old nodes than new ones are left.
  const count = (node, step) => surplus.set(kind(node), (surplus.get(kind(node)) ?? 0) + step);
  for (const node of parent.childNodes) count(node, 1);
  for (const node of fresh.childNodes) count(node, -1);
  let old = parent.firstChild;
  const drop = () => {
    const gone = old;
    old = old.nextSibling;
    count(gone, -1);
    gone.remove();
  };
  for (const node of [...fresh.childNodes]) {
    while (old && kind(old) !== kind(node) && surplus.get(kind(old)) > 0) drop();
    if (old && kind(old) === kind(node)) {
      morph(old, node);
      old = old.nextSibling;
    } else {
      count(node, 1);
      parent.insertBefore(node, old);
    }
  }
  while (old) drop();
}

// ---- The kernel

// Calls lost() when the kernel may be gone, and found() when it may be back. Returns a function that stops watching.
function watchKernel(model, lost, found) {
  const kernel = model.widget_manager?.kernel; // Only JupyterLab has this.
  const signals = [
    [kernel?.statusChanged, (_, status) => ENDED.includes(status) && lost()],
    [kernel?.connectionStatusChanged, (_, status) => (status === "connected" ? found() : lost())],
    [kernel?.disposed, () => lost()],
  ];
  const events = kernel ? "comm:close" : "comm:close comm_live_update";
  for (const [signal, slot] of signals) signal?.connect(slot);
  model.on(events, lost);
  return () => {
    for (const [signal, slot] of signals) signal?.disconnect(slot);
    model.off(events, lost);
  };
}

// A subshell has its own thread, so it hears a message while a cell is running. The message opens a comm of its own,
// because ipykernel hands those of the widget's comm to the thread of the cells.
async function sendPastCells(model, content) {
  const kernel = model.widget_manager?.kernel;
  if (!kernel?.supportsSubshells) return model.send(content);
  const { subshell_id } = (await kernel.requestCreateSubshell({}).done).content;
  const sender = { session: kernel.clientId, username: kernel.username, date: new Date().toISOString() };
  const header = { ...sender, msg_id: content.id, msg_type: "comm_open", version: "5.4", subshell_id };
  const target_name = model.get("_past_cells");
  const comm = { comm_id: kernel.createComm(target_name).commId, target_name, data: content };
  await kernel.sendShellMessage({ channel: "shell", header, parent_header: {}, metadata: {}, content: comm }).done;
  kernel.requestDeleteSubshell({ subshell_id });
}

// ---- The view

function render({ model, el }) {
  const make = (name, className) => Object.assign(document.createElement(name), { className });
  const root = make("div", "wb wb-live tex2jax_ignore mathjax_ignore");
  const [status, page, hideTwin] = [make("div", "wb-status"), make("div", "wb-page"), make("style", "")];
  root.tabIndex = 0;
  root.dataset.lmSuppressShortcuts = "true"; // Keys pressed here are not the notebook's.
  status.setAttribute("role", "status");
  root.append(status, page);
  el.append(hideTwin, root);

  // The static rendering stays in place of this page until a kernel answers.
  const twin = `.wb-static[data-twin="${CSS.escape(model.get("_twin"))}"]`;
  root.hidden = document.querySelector(twin) !== null;

  const view = Math.random().toString(36).slice(2);
  const drafts = new Map(); // A field's name -> the request with its text, which is unsent or was refused.
  const waiting = new Map(); // A message's id -> the request that the kernel has not answered.
  const refused = new Map(); // The name of a control that saves -> its request that failed.
  const replies = [];
  const scrolledTo = new WeakMap();
  let [sent, gone, pressed, drawing, drawn, lastClick, pointed] = [0, false, false, false, null, null, null];

  const all = (selector) => [...page.querySelectorAll(selector)];
  const keyOf = (control) => control.closest("[data-key]")?.dataset.key;
  const nameOf = (control) => JSON.stringify([control.dataset.action, keyOf(control)]);
  const subject = () => page.querySelector(".wb-toolbar").dataset.about;
  const drawnValue = (field) => field.defaultValue ?? field.querySelector("[selected]")?.value;

  // What a control asks for. Below the toolbar, that includes what the page showed, unless its key says it all.
  function request(control, value) {
    const saves = control.closest("[data-saves]") !== null;
    const about = saves || control.closest(".wb-toolbar") ? undefined : JSON.parse(subject());
    return { action: control.dataset.action, key: keyOf(control), name: nameOf(control), value, about, saves, control };
  }

  async function post(message) {
    try {
      await (model.get("_past_cells") ? sendPastCells(model, message) : model.send(message));
    } catch {
      lose(); // The kernel has ended, or the notebook was opened from its saved state.
    }
  }

  function send(asked) {
    if (gone && asked.action !== "hello") return;
    const { action, key, value, about } = asked;
    const id = `${view}-${++sent}`;
    waiting.set(id, asked);
    refused.delete(asked.name);
    post({ id, action, about, value: key === undefined ? value : [key, value] });
    showProgress();
  }

  function submit(field) {
    if (gone) return;
    drafts.delete(nameOf(field));
    send({ ...request(field, field.value), typed: true });
  }

  function activate(control) {
    const editor = control.closest(".wb-card")?.querySelector("textarea");
    if (control.matches("[data-applies]")) return submit(editor);
    if (control.matches("[data-cancels]")) drafts.delete(nameOf(editor));
    send(request(control, control.dataset.value));
  }

  function settle({ id, error }) {
    const asked = waiting.get(id);
    if (!asked) return;
    waiting.delete(id);
    gone = root.hidden = false;
    hideTwin.textContent ||= `${twin}, .jp-OutputArea-child:has(${twin}) { display: none !important; }`;
    if (!error) {
      for (const [name, draft] of drafts) if (draft.error && draft.key === undefined) drafts.delete(name);
    } else if (![...waiting.values()].some((later) => later.name === asked.name)) {
      if (asked.saves) refused.set(asked.name, { ...asked, error });
      if (asked.typed && !drafts.has(asked.name)) drafts.set(asked.name, { ...asked, error });
    }
  }

  function lose() {
    gone = true;
    showProgress();
  }

  // A page that lacks the comment being typed waits for its end, or the rest would land on another neighbor.
  function wouldCutOff(focused, fresh) {
    const draft = focused && drafts.get(nameOf(focused));
    if (!draft?.saves || draft.error) return false;
    return ![...fresh.querySelectorAll(FIELDS)].some((field) => nameOf(field) === draft.name);
  }

  // Nothing moves during a press, so that a click lands on what the reader aimed at.
  function update() {
    if (pressed) return;
    const focused = page.contains(document.activeElement) ? document.activeElement : null;
    const [card, length] = [focused?.closest(".wb-card"), focused?.value?.length];
    const selected = length > 0 && focused.selectionStart === 0 && focused.selectionEnd === length;
    const [hadFocus, editors] = [root.contains(document.activeElement), all("textarea").map(nameOf)];
    for (const reply of replies.splice(0)) settle(reply);
    if (drawn !== model.get("_html")) {
      const fresh = document.createElement("template");
      fresh.innerHTML = model.get("_html");
      if (!wouldCutOff(focused, fresh.content)) {
        [drawn, drawing] = [model.get("_html"), true];
        morphChildren(page, fresh.content);
        drawing = false;
      }
    }
    fillFields();
    setTabStops();
    showProgress();
    const opened = all("textarea").find((editor) => !editors.includes(nameOf(editor)));
    if (opened && hadFocus) opened.focus();
    else if (focused && !focused.isConnected) {
      ((card?.isConnected && card.querySelector("button")) || root).focus({ preventScroll: true });
    } else if (selected) focused.select();
    scroll();
    light(pointed?.isConnected && pointed.dataset.lights ? pointed : null);
  }

  // A field shows what was typed until the kernel has taken it. A comment whose card has gone is saved.
  function fillFields() {
    const fields = all(FIELDS);
    for (const field of fields) {
      const name = nameOf(field);
      const typed = drafts.get(name) ?? [...waiting.values()].findLast((asked) => asked.name === name);
      const value = typed?.value ?? drawnValue(field);
      if (field.value !== value) field.value = value;
    }
    for (const [name, draft] of drafts) {
      if (!draft.saves || draft.error || gone || fields.some((field) => nameOf(field) === name)) continue;
      drafts.delete(name);
      send(draft);
    }
  }

  function showProgress() {
    const asked = [...waiting.values()];
    const busy = !gone && asked.length > 0;
    const failure = [...refused.values()].at(-1)?.error; // It stays after the page's own message has gone.
    const unsaved = page.querySelector("[role=alert]")?.textContent === failure ? "" : failure;
    const remedy = `Disconnected from the kernel. ${page.querySelector(".wb-toolbar")?.dataset.remedy}`;
    root.classList.toggle("wb-gone", gone);
    root.setAttribute("aria-busy", busy);
    status.dataset.state = gone ? "gone" : unsaved ? "refused" : busy ? "waiting" : "";
    const text = gone ? remedy : unsaved || (busy ? "Waiting for the kernel…" : "");
    if (status.textContent !== text) status.textContent = text;
    for (const control of all("button, select")) control.disabled = gone || control.matches("[data-idle]");
    for (const field of all("input, textarea")) field.readOnly = gone;
    for (const control of all("[data-sent]")) delete control.dataset.sent;
    for (const { control, name } of busy ? asked : []) if (control && nameOf(control) === name) control.dataset.sent = "";
    for (const row of all("[data-saves]")) {
      const has = (requests) => [...requests.values()].some(({ key }) => key === row.dataset.key);
      let state = row.dataset.saves ? "Saved" : "";
      if (has(drafts)) state = "Enter saves";
      if (has(waiting)) state = "Waiting…";
      if (has(refused) || (gone && (has(waiting) || has(drafts)))) state = "Not saved";
      Object.assign(row.querySelector("output"), { textContent: state }).dataset.state = state;
    }
  }

  // A box scrolls to its element wb-here when it shows something new, and otherwise stays where the reader left it.
  function scroll() {
    for (const box of root.hidden ? [] : all(".wb-scroll")) {
      const here = box.querySelector(".wb-here");
      const shown = `${box.textContent.slice(0, 200)} ${here?.textContent}`;
      if (scrolledTo.get(box) !== shown) box.scrollTop = here ? here.offsetTop - 60 : 0;
      scrolledTo.set(box, shown);
    }
  }

  // Bars, cells, points and tokens with one action share one tab stop, and the left and right arrows move among them.
  const peers = (action) => all(`[data-action="${CSS.escape(action)}"]:not(${NATIVE})`);
  function setTabStops() {
    for (const stale of all("[tabindex]:not([data-action])")) stale.removeAttribute("tabindex");
    for (const action of new Set(all(`[data-action]:not(${NATIVE})`).map((each) => each.dataset.action))) {
      const group = peers(action);
      const stop = group.find((each) => each.matches(":focus")) ?? group.find((each) => each.matches("[aria-current]"));
      for (const each of group) each.tabIndex = each === (stop ?? group[0]) ? 0 : -1;
    }
  }

  // Pointing at an element with data-lights="a b" lights those with data-lit-by="... a ...".
  function light(source) {
    pointed = source;
    for (const lit of all(".wb-lit")) lit.classList.remove("wb-lit");
    for (const name of source?.dataset.lights.split(" ") ?? []) {
      for (const lit of all(`[data-lit-by~="${CSS.escape(name)}"]`)) lit.classList.add("wb-lit");
    }
    root.classList.toggle("wb-pointing", Boolean(source));
  }

  const listening = new AbortController();
  const on = (target, names, listener, capture = false) => {
    for (const name of names.split(" ")) target.addEventListener(name, listener, { signal: listening.signal, capture });
  };
  const release = () => pressed && setTimeout(() => ((pressed = false), update())); // The click comes first.
  on(root, "pointerdown", (event) => (pressed = event.button === 0 && !event.target.closest("select")));
  on(window, "pointerup pointercancel dragend contextmenu", release, true);
  on(window, "keyup", (event) => event.key === " " && release(), true);
  on(window, "blur", release);
  on(window, "beforeunload", (event) => [...drafts.values()].some(({ saves }) => saves) && event.preventDefault());
  on(root, "mouseover focusin", (event) => light(event.target.closest("[data-lights]")));
  on(root, "mouseleave", () => light(null));

  on(root, "click", (event) => {
    const control = event.target.closest("[data-action]");
    const asks = control && `${nameOf(control)} ${control.dataset.value}`;
    if (event.detail > 1 && asks !== lastClick) return; // The first click of a double click changed what is here.
    lastClick = asks;
    if (!control || control.matches(FIELDS)) return;
    if (!control.matches(NATIVE)) root.focus({ preventScroll: true }); // The arrows go on turning the page.
    activate(control);
  });
  on(root, "input", ({ target }) => {
    if (target.matches("select") || (target.type === "search" && !target.value)) return submit(target);
    drafts.set(nameOf(target), { ...request(target, target.value), typed: true });
    showProgress();
  });
  on(root, "focusout", ({ target }) => {
    const draft = !drawing && target.matches("input") && drafts.get(nameOf(target));
    if (draft && (draft.saves || !draft.error)) submit(target);
  });
  on(root, "keydown", (event) => {
    event.stopPropagation();
    const { target, key } = event;
    const modified = event.altKey || event.ctrlKey || event.metaKey;
    const drawnControl = target.matches(`[data-action]:not(${NATIVE})`);
    const cancel = target.closest(".wb-card")?.querySelector("[data-cancels]");
    if (event.isComposing || gone) return;
    if (key === "Escape" && cancel && !target.matches("input")) activate(cancel);
    else if (target.matches("textarea")) key === "Enter" && modified && submit(target);
    else if (target.matches("input")) {
      if (key === "Enter" && drafts.has(nameOf(target))) submit(target);
      if (key === "Escape" && drafts.delete(nameOf(target))) {
        event.preventDefault();
        refused.delete(nameOf(target));
        update();
      }
    } else if (target.matches("button") && key === " ") pressed = true;
    else if (drawnControl && (key === "Enter" || key === " ")) {
      event.preventDefault();
      activate(target);
    } else if (key in KEYS && !modified && !target.matches("select")) {
      event.preventDefault();
      const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
      if (!drawnControl || !step) return send({ action: "key", value: KEYS[key] });
      const group = peers(target.dataset.action);
      group.at((group.indexOf(target) + step) % group.length).focus();
      setTabStops();
    }
  });

  const onReply = () => (replies.push(model.get("_reply")), update());
  const greet = () => send({ action: "hello", value: view });
  const stopWatching = watchKernel(model, lose, greet);
  model.on("change:_html", update);
  model.on("change:_reply", onReply);
  update();
  greet();
  return () => {
    listening.abort();
    stopWatching();
    model.off("change:_html", update);
    model.off("change:_reply", onReply);
    for (const draft of drafts.values()) if (draft.saves) send(draft); // The cell was run again, or cleared.
    send({ action: "goodbye", value: view });
  };
}

export default { render };
