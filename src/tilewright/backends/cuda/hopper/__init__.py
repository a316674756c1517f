"""What sm_90a adds: `wgmma`, and a producer warp that feeds it through TMA."""
