tau_iou: 0.4 # Eq. 3: the maximum IoU of an LPL with an HPL
tau_bg: 0.99 # Eq. 4: its maximum background probability
tau_lc: 0.9 # Eq. 5: its minimum confidence among the foreground classes
