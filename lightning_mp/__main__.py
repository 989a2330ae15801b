from lightning_mp.app.main import main

if __name__ == "__main__":
    main()
