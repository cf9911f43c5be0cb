"""The numbers behind the reports. `lpld.report` renders them."""
