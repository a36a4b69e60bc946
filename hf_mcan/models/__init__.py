"""The models. Files here import only their siblings, because a checkpoint carries copies of them."""
