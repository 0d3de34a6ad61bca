"""Nights on Prefect's work pools. Import these modules only inside `prefect_server`, or in a worker's flow run."""
