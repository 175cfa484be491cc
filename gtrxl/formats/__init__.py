"""Reading what older releases stored. The rest of the package knows only today's formats."""
