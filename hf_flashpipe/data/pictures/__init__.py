"""Pictures in a row of data: where they stand, how they are opened, and what a processor makes of them."""
