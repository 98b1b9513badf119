"""Nominal and ordinal columns: alone as latent classes or one trait, or beside continuous columns."""
