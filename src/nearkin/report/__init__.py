"""Evaluations for people: `summary` words them once, `plots` draws them, `page` lays them out."""
