"""FlyDSL. A variant is identified by the IR that FlyDSL's own front end makes of it."""
