const filters = document.getElementById("filters");

function passes(facets) {
  const { family, hardware, problems } = filters.elements;
  return (!family.value || facets.family === family.value)
    && (!hardware.value || facets.hardware === hardware.value)
    && (!problems.checked || facets.is_problem);
}

function applyFilters() {
  const items = [...document.querySelectorAll("[data-facets]")];
  for (const item of items) item.hidden = !passes(JSON.parse(item.dataset.facets));
  for (const list of document.querySelectorAll(".rows")) list.hidden = !list.querySelector(".row:not([hidden])");
  // What a filter hides must not be taken for the absence of trouble.
  const hidden = (selector) => items.filter((item) => item.hidden && item.matches(selector))
    .reduce((sum, item) => sum + Number(item.dataset.count), 0);
  filters.querySelector("output").textContent =
    hidden("*") ? `Hidden: ${hidden(".row")} series, and ${hidden(".alert.open")} of the open alerts.` : "";
}

function readAddress() {
  const asked = new URLSearchParams(location.hash.slice(1));
  for (const name of ["family", "hardware"]) {
    filters.elements[name].value = asked.get(name) ?? "";
    if (filters.elements[name].selectedIndex < 0) filters.elements[name].value = "";
  }
  filters.elements.problems.checked = asked.has("problems");
  applyFilters();
}

// A page is read long after it is drawn.
function followClock() {
  const hasCome = (time) => Date.parse(time) <= Date.now();
  for (const each of document.querySelectorAll("[data-until]")) each.hidden = hasCome(each.dataset.until);
  for (const each of document.querySelectorAll("[data-from]")) each.hidden = !hasCome(each.dataset.from);
}

if (filters) {
  filters.addEventListener("change", () => {
    applyFilters();
    history.replaceState(null, "", `#${new URLSearchParams([...new FormData(filters)].filter(([, value]) => value))}`);
  });
  addEventListener("hashchange", readAddress);
  readAddress();
}
followClock();
setInterval(followClock, 60_000);
// Only `bitwatch report --port` can compare, and the same files may lie on any server.
if (location.protocol.startsWith("http")) {
  const link = document.getElementById("compare");
  fetch(link.href, { method: "HEAD" }).then((answer) => (link.hidden = !answer.ok), () => {});
}
