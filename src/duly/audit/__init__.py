"""What an auditor and an operator need: tokens, the observed journal, holds, purges, the manifest."""
