"""The robot process: control loop, safety filters, recorder and drivers. It never imports torch."""
