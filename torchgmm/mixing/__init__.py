"""How rows are shared out among components, whatever those components are."""
