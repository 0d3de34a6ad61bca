"""The suite file and the ways to run it. Only this package imports Prefect."""
