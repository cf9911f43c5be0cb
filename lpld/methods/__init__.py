"""The paper's mathematics. Equation numbers are those of Yoon et al., ECCV 2024."""
