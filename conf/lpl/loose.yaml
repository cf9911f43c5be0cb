# More LPL, of less certain class.
tau_iou: 0.4
tau_bg: 0.99
tau_lc: 0.5
