# The student sees the unaltered pixels.
_target_: null
