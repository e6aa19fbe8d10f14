"""Figures and the HTML report. `verbs`, `report`, `page` and `prose` can be imported without matplotlib."""
