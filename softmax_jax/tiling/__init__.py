"""How the kernel cuts a problem (`tiles`), and which tiling the vendor picks (`host`)."""
