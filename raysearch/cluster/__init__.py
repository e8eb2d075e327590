"""Ray: starting or joining it, placing gangs of ranks on devices, and watching them."""
