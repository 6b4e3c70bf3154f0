def names_in(folder):
    return sorted(each.name for each in folder.iterdir())
