"""Plotly figures and HTML pages, drawn from tracking's records. Only this package imports Plotly."""
