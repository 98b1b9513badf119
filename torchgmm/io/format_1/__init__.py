"""The keys of saved mixtures and results, as docs/format.md lists them. Later versions only add keys.

Every saved key is spelled out in this package, beside the code's name for the same thing. Keys never change: after
renaming a field or a module's attribute, change only the code's side here.
"""
