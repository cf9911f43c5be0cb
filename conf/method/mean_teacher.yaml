# LPLD without its distillation term.
name: mean_teacher
