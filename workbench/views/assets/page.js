// Shows the page that Python drew, and reports clicks, edits and arrow keys back to it.

const FIELDS = "input, select, textarea";
const KEYS = { ArrowLeft: "left", ArrowRight: "right", ArrowUp: "up", ArrowDown: "down" };

function render({ model, el }) {
  const root = document.createElement("div");
  root.className = "wb wb-live wb-waiting tex2jax_ignore mathjax_ignore";
  root.tabIndex = 0;
  root.dataset.lmSuppressShortcuts = "true"; // Keys pressed here are not the notebook's.
  const hideTwin = document.createElement("style");
  el.append(hideTwin, root);

  // The static rendering stays in place of this page until a kernel answers.
  const twin = `.wb-static[data-twin="${CSS.escape(model.get("_twin"))}"]`;
  root.hidden = document.querySelector(twin) !== null;
  const onMessage = (message) => {
    if (!message.live) return;
    root.hidden = false;
    root.classList.remove("wb-waiting");
    scroll(); // A hidden page cannot be scrolled.
    hideTwin.textContent = `${twin}, .jp-OutputArea-child:has(${twin}) { display: none !important; }`;
  };

  let drawing = false;
  const send = (action, value) => model.send({ action, value });
  const same = (a, b) => ["action", "value", "key"].every((name) => a.dataset[name] === b.dataset[name]);

  function draw() {
    const focused = root.contains(document.activeElement) ? document.activeElement : null;
    const typed = focused?.matches("input, textarea") && focused.value !== focused.defaultValue ? focused.value : null;
    drawing = true;
    root.innerHTML = model.get("_html");
    drawing = false;
    if (focused) {
      const again = [...root.querySelectorAll("[data-action]")].find((other) => same(other, focused));
      (again?.matches(FIELDS) ? again : root).focus({ preventScroll: true });
      if (again?.matches("input, textarea")) {
        if (typed !== null) again.value = typed;
        again.setSelectionRange(again.value.length, again.value.length);
      }
    }
    scroll();
  }

  function scroll() {
    for (const box of root.querySelectorAll(".wb-scroll")) {
      const here = box.querySelector(".wb-here");
      if (here) box.scrollTop = here.offsetTop - 60;
    }
  }

  function submit(field) {
    if (field.matches("input, textarea")) {
      if (field.value === field.defaultValue) return;
      field.defaultValue = field.value;
    }
    send(field.dataset.action, field.dataset.key === undefined ? field.value : [field.dataset.key, field.value]);
  }

  root.addEventListener("click", (event) => {
    const target = event.target.closest("[data-action]");
    if (target && !target.matches(FIELDS) && !target.disabled) send(target.dataset.action, target.dataset.value);
  });
  root.addEventListener("change", (event) => {
    if (!drawing && event.target.dataset.action) submit(event.target);
  });
  root.addEventListener("keydown", (event) => {
    event.stopPropagation();
    const { target, key } = event;
    if (target.matches(FIELDS)) {
      if (key === "Enter" && target.matches("input")) submit(target);
    } else if (key in KEYS && !event.altKey && !event.ctrlKey && !event.metaKey) {
      event.preventDefault();
      send("key", KEYS[key]);
    } else if (key === "Enter" && target.matches("[data-action]:not(button)")) {
      send(target.dataset.action, target.dataset.value);
    }
  });

  // Pointing at an element with data-lights="a b" lights those with data-lit-by="... a ...".
  function light(source) {
    for (const lit of root.querySelectorAll(".wb-lit")) lit.classList.remove("wb-lit");
    for (const name of source?.dataset.lights.split(" ") ?? []) {
      for (const lit of root.querySelectorAll(`[data-lit-by~="${CSS.escape(name)}"]`)) lit.classList.add("wb-lit");
    }
    root.classList.toggle("wb-pointing", Boolean(source));
  }
  root.addEventListener("mouseover", (event) => light(event.target.closest("[data-lights]")));
  root.addEventListener("mouseleave", () => light(null));

  model.on("change:_html", draw);
  model.on("msg:custom", onMessage);
  draw();
  try {
    send("hello");
  } catch {
    // A notebook opened from its saved state has no kernel to ask.
  }
  return () => {
    model.off("change:_html", draw);
    model.off("msg:custom", onMessage);
  };
}

export default { render };
