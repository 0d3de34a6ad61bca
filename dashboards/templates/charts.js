// Plotly's toolbar otherwise offers to upload a chart to its cloud.
const SETTINGS = {
  displaylogo: false, showSendToCloud: false, responsive: true,
  modeBarButtonsToRemove: ["lasso2d", "select2d", "autoScale2d", "zoomIn2d", "zoomOut2d"],
};
const isDark = matchMedia("(prefers-color-scheme: dark)"), isNarrow = matchMedia("(max-width: 640px)");

function inTheme(layout) {
  const [ink, card] = ["--ink", "--card"].map((name) => getComputedStyle(document.body).getPropertyValue(name));
  layout.font.color = ink;
  Object.assign(layout.hoverlabel, { bgcolor: card, font: { color: ink } });
  layout.modebar = { bgcolor: "rgba(0,0,0,0)", color: "#888888", activecolor: ink };
}

// Labels give way, so that the data stays in view.
function narrowed({ data, layout }, width) {
  const shorter = (text) => (text.length > 18 ? `${text.slice(0, 8)}…${text.slice(-9)}` : text);
  if (layout.yaxis.ticktext) layout.yaxis.ticktext = layout.yaxis.ticktext.map(shorter);
  if (layout.xaxis.type === "linear" && layout.xaxis.tickvals?.length > 10) {
    const step = Math.ceil(layout.xaxis.tickvals.length / 10);
    for (const key of ["tickvals", "ticktext"]) layout.xaxis[key] = layout.xaxis[key].filter((_, at) => at % step === 0);
  }
  layout.margin = { ...layout.margin, l: 0, r: 4 };
  if (layout.meta?.columns) data[1].textfont.size = Math.max(7, Math.min(11, (width - 50) / layout.meta.columns / 3.1));
}

function setUp(figure) {
  const { figures, notes } = JSON.parse(figure.querySelector("script").textContent);
  const plot = figure.querySelector(".plot"), picker = figure.querySelector("select");
  function draw() {
    const chosen = picker ? picker.selectedIndex : 0, shown = structuredClone(figures[chosen]);
    if (notes.length) figure.querySelector("p").textContent = notes[chosen];
    plot.style.height = `${shown.layout.height}px`;
    plot.style.maxWidth = shown.layout.meta?.width ? `${shown.layout.meta.width}px` : "";
    inTheme(shown.layout);
    if (isNarrow.matches) narrowed(shown, plot.clientWidth);
    Plotly.react(plot, shown.data, shown.layout, isNarrow.matches ? { ...SETTINGS, displayModeBar: false } : SETTINGS);
  }
  draw();
  for (const source of [picker, isDark, isNarrow]) source?.addEventListener("change", draw);
  const linkOf = (event) => event.points.map((point) => point.customdata).find(Boolean);
  const open = (link) => window.open(link.startsWith("#/") ? `${document.body.dataset.mlflow}/${link}` : link, "_blank", "noopener");
  plot.on("plotly_click", (event) => linkOf(event) && open(linkOf(event)));
  plot.on("plotly_hover", (event) => linkOf(event) && (plot.querySelector(".nsewdrag").style.cursor = "pointer"));
  plot.on("plotly_unhover", () => (plot.querySelector(".nsewdrag").style.cursor = ""));
}

document.querySelectorAll("figure").forEach(setUp);
