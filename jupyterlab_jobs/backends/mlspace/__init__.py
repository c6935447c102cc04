"""Cloud.ru ML Space. `node`, `seats`, `posting` and `brief` run there, and the rest here."""
