"""What the families that call ttnn share: its releases, and the card, simulator or mock device that it runs on."""
