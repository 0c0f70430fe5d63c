"""Tuning: times the candidates that planners offer, and puts the winners on the device's target."""
