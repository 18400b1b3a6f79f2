"""Gluon device code for Hopper: TMA pipelines, wgmma, the tile scheduler and flags."""
