"""Chains of steps: how they are written, evaluated, resumed and drawn. Nothing here touches the database."""
