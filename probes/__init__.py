"""Everything that measures. It imports without MLflow, Prefect or Plotly."""
