"""The client's side of local jobs. `torchrelay.local` runs them."""
