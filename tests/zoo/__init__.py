"""Models made by the real exporters and quantisers, and faults to plant in them."""
